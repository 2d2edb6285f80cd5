<script lang="ts">
  import { shell } from "../app/shell.svelte";
  import { commands, type Kind, type ModelInfo } from "../bindings";
  import { formatBytes } from "../format";
  import { hasTower } from "./status";

  type Props = { model: ModelInfo; disabled?: boolean; testid?: string };
  let { model, disabled = false, testid }: Props = $props();

  type Choice = { kind: Kind | null; label: string; help: string; impossible?: boolean };
  const choices: Choice[] = $derived([
    {
      kind: null,
      label: "Auto",
      help: `Detected as ${model.detected_kind.toUpperCase()}. ${model.detection}`,
    },
    { kind: "llm", label: "LLM", help: "Text only" },
    {
      kind: "vlm",
      label: "VLM",
      help:
        model.tower_problem ??
        (hasTower(model)
          ? `Text and images, for ${formatBytes(model.tower_bytes)} more`
          : model.detection),
      impossible: !hasTower(model),
    },
  ]);
</script>

<div role="group" aria-label="Treat the model as" data-testid={testid} data-kind={model.kind}>
  {#each choices as { kind, label, help, impossible } (label)}
    <button
      data-testid="kind-{kind ?? 'auto'}"
      title={help}
      aria-pressed={model.settings.model_type_override === kind}
      disabled={disabled || impossible}
      onclick={() => shell.attempt(() => commands.treatAs(model.id, kind))}
    >
      {label}
    </button>
  {/each}
</div>

<style>
  div {
    display: flex;
    flex: none;
    padding: 2px;
    border-radius: 7px;
    background: var(--fill);
  }
  button {
    width: 48px;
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
