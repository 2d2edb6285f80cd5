<script lang="ts">
  import { polled } from "../app/query.svelte";
  import { commands, type RequestRecord } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import { formatCount, formatSeconds } from "../format";

  const FIRST_SHOWN = 10;
  const requests = polled(commands.recentRequests);
  const records = $derived(requests.value ?? []);
  let showsAll = $state(false);

  function figures(record: RequestRecord): string {
    const { first_token_milliseconds: wait, tokens_per_second: speed } = record;
    const tokens = `${formatCount(record.prompt_tokens)} in (${formatCount(record.cached_tokens)} cached), ${formatCount(record.completion_tokens)} out`;
    return [
      new Date(record.time * 1000).toLocaleTimeString(),
      record.model,
      wait !== null && `${tokens} · first token in ${formatSeconds(wait / 1000)}`,
      speed !== null && `${speed.toFixed(1)} tokens/s`,
    ]
      .filter(Boolean)
      .join(" · ");
  }
</script>

<Group title="Recent API requests" note="Prompts and replies are never recorded.">
  {#each showsAll ? records : records.slice(0, FIRST_SHOWN) as record, index (index)}
    <div class="request selectable" data-testid="request">
      <div class="inline">
        <span class="grow truncate">{record.route}</span>
        <span class="caption">{formatSeconds(record.milliseconds / 1000)}</span>
        <span class="badge">{record.status ?? "–"}</span>
      </div>
      <p class="caption">{figures(record)}</p>
      {#if record.error}<p class="caption danger">
          {[record.error, record.error_message].filter(Boolean).join(": ")}
        </p>{/if}
    </div>
  {:else}
    <Row
      label="None yet"
      hint="They appear here as other apps call Perch."
      problem={requests.problem ?? undefined}
    />
  {/each}
  {#if !showsAll && records.length > FIRST_SHOWN}
    <Row label="{records.length - FIRST_SHOWN} earlier"
      ><button class="button" onclick={() => (showsAll = true)}>Show all</button></Row
    >
  {/if}
</Group>

<style>
  .request {
    padding: 8px 0;
  }
</style>
