<!-- Why a message got no whole reply, and the buttons that mend it. -->
<script lang="ts">
  import { findModel } from "../app/backend.svelte";
  import { shell } from "../app/shell.svelte";
  import { commands, type Kind, type ModelInfo, type Remedy, type ReplyFailure } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import { formatCount } from "../format";
  import { contextWindow, hasTower } from "../models/status";
  import { readExpertsFromDisk } from "../models/switching";
  import { chat } from "./chat.svelte";

  type Props = {
    failure: ReplyFailure;
    /** The model that failed. */
    modelName: string;
    /** The model still sees turns before this message. */
    hasEarlierTurns: boolean;
    /** The reply has begun, so trying again continues it. */
    continues?: boolean;
    /** Goes before the cause. */
    lead?: string;
    onretry: (remedy: Remedy | null) => void;
    ondismiss?: () => void;
  };
  let {
    failure,
    modelName,
    hasEarlierTurns,
    continues = false,
    lead = "",
    onretry,
    ondismiss,
  }: Props = $props();
  const failed = $derived(findModel(modelName));
  // Trying again uses the chat's models as they are now.
  const name = $derived(
    continues || modelName === chat.open?.view.chat.options.second_model ? modelName : chat.picked,
  );
  const model = $derived(findModel(name));
  const blind = $derived(
    failure.code === "vision_unavailable" && (model?.kind === "llm" || !!model?.tower_problem),
  );
  const towerBroken = $derived(
    failure.code === "model_load_failed" &&
      model === failed &&
      model?.kind === "vlm" &&
      !!model.tower_problem,
  );
  const isFull = $derived(failure.code === "context_length_exceeded");
  const isShortOfMemory = $derived(
    ["insufficient_memory", "prefill_memory_exceeded"].includes(failure.code),
  );
  const KV_ADVICE = /: set the model's `kv_bits` to (\d)/;
  /** The width of KV cache with which the refused request would fit. */
  const kvBits = $derived(isShortOfMemory ? KV_ADVICE.exec(failure.message)?.[1] : undefined);
  const EXPERTS_ADVICE = ": set the model's `stream_experts` to true";
  const fitsStreamed = $derived(isShortOfMemory && failure.message.includes(EXPERTS_ADVICE));
  const limit = $derived(failure.context_window);
  const most = $derived(failed?.inherited.max_context_window);
  const isOwnLimit = $derived(isFull && !!limit && !!most && limit < most);

  /** Says so if the user has removed the cause since. */
  const mended = $derived.by(() => {
    if (!model) return null;
    if (failure.code === "vision_unavailable" && !blind)
      return `${model.name} can see the images now.`;
    const now = contextWindow(model, name);
    return isFull && limit && now && now > limit
      ? `The context now holds ${formatCount(now)} tokens.`
      : null;
  });

  const text = $derived.by(() => {
    if (blind) return failure.message.replace(" with `text_only`", "");
    if (kvBits) return failure.message.replace(KV_ADVICE, "");
    if (fitsStreamed) return failure.message.replace(EXPERTS_ADVICE, "");
    if (!isFull || !failed || !limit || /summary/.test(failure.message)) return failure.message;
    const what = hasEarlierTurns
      ? "This chat"
      : continues
        ? "This message, with its reply,"
        : "This message";
    const setting = isOwnLimit
      ? ` That is your Context window setting; the model can take ${formatCount(most ?? 0)}.`
      : "";
    return `${what} did not fit in the context of ${failed.name}, which is ${formatCount(limit)} tokens.${setting}`;
  });

  function retryAs(id: string, kind: Kind) {
    void shell.attempt(async () => {
      await commands.treatAs(id, kind);
      onretry(null);
    });
  }

  function retryQuantized({ id, settings, profiles }: ModelInfo) {
    const change = { kv_bits: Number(kvBits) };
    const [profile, own] = Object.entries(profiles).find(([key]) => name === `${id}:${key}`) ?? [];
    void shell.attempt(async () => {
      if (profile && own) await commands.saveProfile(id, profile, { ...own, ...change });
      else await commands.saveModelSettings(id, { ...settings, ...change });
      onretry(null);
    });
  }

  function retryStreamed(model: ModelInfo) {
    void shell.attempt(async () => {
      await readExpertsFromDisk(model);
      onretry(null);
    });
  }

  function showSettings() {
    shell.inspectedModel = failed?.id ?? null;
    shell.screen = "models";
  }
</script>

{#snippet action(label: string, testid: string, onclick: () => void, primary = false)}
  <button class={["button", { primary }]} data-testid={testid} {onclick}>{label}</button>
{/snippet}

<Banner
  tone={mended ? "info" : "problem"}
  testid={mended ? "chat-mended" : "chat-error"}
  text="{lead}{mended ?? text}"
  {ondismiss}
>
  {#if !model}
    {@render action("Get a model", "get-a-model", () => (shell.screen = "discover"))}
  {:else if blind}
    {#if hasTower(model)}
      {@render action("Treat as VLM", "treat-as-vlm", () => retryAs(model.id, "vlm"), true)}
    {/if}
    {@render action("Continue without images", "continue-without-images", () =>
      onretry("withhold_images"),
    )}
  {:else}
    {#if towerBroken}
      {@render action("Treat as LLM", "treat-as-llm", () => retryAs(model.id, "llm"), true)}
    {/if}
    {#if kvBits && model === failed}
      {@render action(
        `Use ${kvBits}-bit KV cache`,
        "quantize-kv",
        () => retryQuantized(model),
        true,
      )}
    {/if}
    {#if fitsStreamed && model === failed}
      {@render action("Read experts from disk", "stream-experts", () => retryStreamed(model), true)}
    {/if}
    {#if hasEarlierTurns && isFull && !mended}
      {@render action("Summarise older turns", "summarise", () => onretry("summarise"), true)}
      {@render action("Drop older turns", "drop-oldest", () => onretry("drop_oldest"))}
    {/if}
    {#if isOwnLimit && !mended}
      {@render action("Change the setting", "change-context", showSettings)}
    {:else if isShortOfMemory}
      {@render action("Show memory", "show-memory", () => (shell.screen = "memory"))}
    {/if}
    {#if !continues || !isFull || mended}
      {@render action(continues ? "Continue" : "Retry", continues ? "continue" : "retry", () =>
        onretry(null),
      )}
    {/if}
  {/if}
</Banner>
