<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type Kind, type ModelInfo } from "../bindings";
  import { formatBytes } from "../format";

  type Props = { model: ModelInfo; disabled?: boolean; testid?: string };
  let { model, disabled = false, testid }: Props = $props();

  const KINDS = $derived({
    llm: { label: "LLM", help: "Text only" },
    vlm: { label: "VLM", help: `Text and images, for ${formatBytes(model.tower_bytes)} more` },
    embedding: { label: "Embedding", help: "Turns text into vectors" },
    reranker: { label: "Reranker", help: "Scores documents against a query" },
    speech: { label: "Speech", help: "Transcribes recordings" },
  });
  const detection = $derived(`Detected as ${KINDS[model.detected_kind].label}. ${model.detection}`);
  const choices: { kind: Kind | null; label: string; help: string }[] = $derived([
    { kind: null, label: "Auto", help: detection },
    ...model.kind_choices.map((kind) => ({ kind, ...KINDS[kind] })),
  ]);
</script>

<div role="group" aria-label="Treat the model as" data-testid={testid} data-kind={model.kind}>
  {#if model.kind_choices.length === 0}
    <span title={detection}>{KINDS[model.kind].label}</span>
  {:else}
    {#each choices as { kind, label, help } (label)}
      <button
        data-testid="kind-{kind ?? 'auto'}"
        title={help}
        aria-pressed={model.settings.model_type_override === kind}
        {disabled}
        onclick={() => shell.attempt(() => commands.treatAs(model.id, kind))}
      >
        {label}
      </button>
    {/each}
  {/if}
</div>

<style>
  div {
    display: flex;
    flex: none;
    padding: 2px;
    border-radius: 7px;
    background: var(--fill);
  }
  span {
    color: var(--muted);
    line-height: 22px;
  }
  button,
  span {
    min-width: 48px;
    padding: 0 8px;
    height: 22px;
    border-radius: 5px;
    font-size: 12px;
    text-align: center;
  }
  button[aria-pressed="true"] {
    background: var(--control);
    box-shadow: 0 1px 2px rgb(0 0 0 / 18%);
    font-weight: 500;
  }
</style>
