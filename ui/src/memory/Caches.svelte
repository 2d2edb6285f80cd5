<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type CacheKind, type CacheStatus } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import { formatBytes, formatShare, fraction } from "../format";

  let { caches }: { caches: CacheStatus } = $props();

  const use = (bytes: number, budget: number) => (budget > 0 ? formatShare(bytes, budget) : "Off");
  const reused = (part: number, whole: number, what: string) =>
    whole > 0 ? `${Math.round(100 * fraction(part, whole))}% of ${what} reused` : "Not used yet";
</script>

{#snippet clear(kind: CacheKind | null)}
  <button
    class="button"
    data-testid="clear-{kind ?? 'caches'}"
    aria-label="Clear {kind ?? 'all'}"
    onclick={() => shell.attempt(() => commands.clearCaches(kind))}
    >{kind ? "Clear" : "Clear all"}</button
  >
{/snippet}

<Group title="Caches">
  <Row
    label="Prompts"
    hint={reused(caches.cached_tokens, caches.prompt_tokens, "tokens")}
    value={use(caches.prefix_ram_bytes, caches.prefix_ram_budget_bytes)}
    >{@render clear("prompts")}</Row
  >
  <Row
    label="Images"
    hint={reused(caches.images - caches.images_encoded, caches.images, "images")}
    value={use(caches.image_ram_bytes, caches.image_ram_budget_bytes)}
    >{@render clear("images")}</Row
  >
  {#if caches.expert_ram_bytes > 0}
    <Row
      label="Experts"
      hint="Read from disk, and given up first when memory is needed"
      value={formatBytes(caches.expert_ram_bytes)}
    />
  {/if}
  <Row label="On disk" value={use(caches.disk_bytes, caches.disk_budget_bytes)}>
    {@render clear(null)}
  </Row>
</Group>
