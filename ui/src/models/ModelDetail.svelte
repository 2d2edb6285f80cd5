<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type Fit, type ModelInfo, type Overview } from "../bindings";
  import { chat } from "../chat/chat.svelte";
  import Banner from "../controls/Banner.svelte";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import Sheet from "../controls/Sheet.svelte";
  import { downloader } from "../discover/download.svelte";
  import { formatBytes, formatCount } from "../format";
  import { benchmarks } from "../benchmarks/benchmarks.svelte";
  import KindPicker from "./KindPicker.svelte";
  import Profiles from "./Profiles.svelte";
  import { describeLayers, describeRoom, maySplit } from "./room";
  import { canChat, contextWindow, isOn, isUsable } from "./status";
  import { readExpertsFromDisk, switchModel } from "./switching";

  let { model, fit, overview }: { model: ModelInfo; fit?: Fit; overview: Overview } = $props();
  let trashing = $state(false);
  let isChecked = $state(false);
  const isRepairable = $derived(model.is_damaged && model.repo !== null);
  const facts = $derived(
    [model.family, model.quantization, `${formatBytes(model.size_bytes)} on disk`].filter(Boolean),
  );

  function openChat() {
    void chat.startOver(model.id);
  }

  function streamExperts() {
    void shell.attempt(() => readExpertsFromDisk(model));
  }

  async function repair() {
    isChecked = false;
    isChecked = await downloader.repair(model);
  }
</script>

{#snippet downloadAgain()}
  <button
    class="button primary"
    data-testid="download-again"
    disabled={downloader.current !== null}
    onclick={repair}>Download again</button
  >
{/snippet}

<div class="scroller">
  <div class="column">
    <header>
      <h2 class="selectable">{model.name}</h2>
      <p>{facts.join(" · ")}</p>
      <p class="caption selectable">{model.path}</p>
      <div class="inline actions">
        {#if canChat(model) && isUsable(model)}<button class="button primary" onclick={openChat}
            >Chat</button
          >{/if}
        <button
          class="button"
          data-testid="model-doctor"
          disabled={!!benchmarks.running}
          onclick={() => benchmarks.examine(model.id)}>Run doctor</button
        >
        <button
          class="button"
          data-testid="reveal-model"
          onclick={() => shell.attempt(() => commands.revealModel(model.id))}
          >{overview.is_mac ? "Reveal in Finder" : "Show in Files"}</button
        >
        {#if model.repo && !isRepairable}
          <button
            class="button"
            data-testid="verify-model"
            title="Compares its files with the Hub’s, and downloads those that differ"
            disabled={downloader.current !== null}
            onclick={repair}>Verify files</button
          >
        {/if}
        <button class="button" data-testid="trash-model" onclick={() => (trashing = true)}
          >Move to Trash…</button
        >
      </div>
    </header>
    {#if isChecked && !model.is_damaged}
      <Banner
        testid="model-verified"
        text="Its files match the Hub’s."
        ondismiss={() => (isChecked = false)}
      />
    {/if}
    {#if model.reason && isOn(model)}
      <Banner text={model.reason} />
    {:else if model.reason}
      <Banner tone="problem" testid="model-problem" text={model.reason}>
        {#if isRepairable}{@render downloadAgain()}{/if}
        <button class="button" data-testid="retry-load" onclick={() => switchModel(model.id, true)}
          >Retry</button
        >
      </Banner>
    {/if}
    {#if fit}
      <Group title="Memory">
        <div data-testid="model-fit">
          <Row
            label="{isOn(model) ? 'Uses' : 'Needs'} {formatBytes(model.memory_bytes)}"
            hint={describeRoom(fit.room) +
              (isOn(model) ? "" : ` While loading, it takes up to ${formatBytes(fit.load_bytes)}.`)}
          />
        </div>
        {#if fit.streamed_bytes !== null}
          <Row
            label="It fits with its experts read from disk"
            hint="It then needs {formatBytes(
              fit.streamed_bytes,
            )}, and caches experts in what is free. The answers are the same, but slower."
          >
            <button class="button" data-testid="stream-experts" onclick={streamExperts}
              >Read from disk</button
            >
          </Row>
        {/if}
        {#if fit.room.verdict === "too_large" && maySplit(model)}
          <Row
            label="It will be split over other Macs"
            hint="If your peers have it, and room for it"
          />
        {/if}
        {#each model.stages as stage (stage.first_layer)}
          <div data-testid="model-stage">
            <Row label={describeLayers(stage)} value={stage.peer ?? "This Mac"} />
          </div>
        {/each}
        {#if fit.longest_context !== null}
          <Row
            label="Longest context that fits"
            hint={fit.longest_context === contextWindow(model)
              ? "Its whole context window"
              : "Beside the models that stay loaded"}
            value="{formatCount(fit.longest_context)} tokens"
          />
        {/if}
      </Group>
    {/if}
    <Group title="Model type">
      <Row label="Detected as {model.detected_kind.toUpperCase()}" hint={model.detection}
        ><KindPicker {model} /></Row
      >
      {#if model.tower_problem}
        <Row label="Vision tower" hint={model.tower_problem} value="Unavailable">
          {#if isRepairable && model.state !== "failed"}{@render downloadAgain()}{/if}
        </Row>
      {:else if model.tower_bytes > 0}
        <Row
          label="Vision tower"
          hint="Lets the model see images. Loaded only for a VLM."
          value={formatBytes(model.tower_bytes)}
        />
      {/if}
    </Group>
    <Profiles {model} />
  </div>
</div>

{#if trashing}
  <Sheet
    title="Move {model.name} to the Trash?"
    text="The model is turned off, and its files go to the Trash. Its folder goes too, unless it holds other files or is one that you added to Perch. Other apps that use the model will lose it."
    action="Move to Trash"
    destructive
    onconfirm={() => commands.trashModel(model.id)}
    onclose={() => (trashing = false)}
  >
    <p class="caption selectable">{model.path}</p>
  </Sheet>
{/if}

<style>
  header {
    display: grid;
    gap: 2px;
    padding: 0 12px;
  }
  h2 {
    font-size: 17px;
  }
  .actions {
    flex-wrap: wrap;
    margin-top: 10px;
  }
</style>
