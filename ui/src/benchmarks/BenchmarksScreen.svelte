<script lang="ts">
  import Screen from "../app/Screen.svelte";
  import { findModel } from "../app/backend.svelte";
  import { shell } from "../app/shell.svelte";
  import { commands, type Overview, type Progress, type Benchmark } from "../bindings";
  import { readAsBase64 } from "../chat/files";
  import Banner from "../controls/Banner.svelte";
  import Bar from "../controls/Bar.svelte";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import FirstRun from "../discover/FirstRun.svelte";
  import { fraction } from "../format";
  import ModelSelect from "../models/ModelSelect.svelte";
  import { canChat, readiest } from "../models/status";
  import { parseWhole } from "../settings/numbers";
  import OutcomeView from "./OutcomeView.svelte";
  import { benchmarks } from "./benchmarks.svelte";

  const RANGES = {
    "Prompt tokens": [1, 262_144],
    Batch: [1, 32],
    Seed: [0, 2 ** 32 - 1],
    Questions: [1, 10_000],
  } as const;
  let { overview }: { overview: Overview } = $props();
  let picker = $state<HTMLInputElement>();
  const { fields } = benchmarks;
  const model = $derived(findModel(benchmarks.picked));
  const disabled = $derived(benchmarks.running !== null || !model || model.state === "missing");
  const blocked = $derived(disabled || !model || !canChat(model));

  $effect(() => {
    if (!model)
      benchmarks.picked =
        (readiest(overview.models.filter(canChat)) ?? overview.models[0])?.id ?? null;
  });

  const number = (label: keyof typeof fields) =>
    parseWhole(label, fields[label], RANGES[label][0], RANGES[label][1]);
  const run = (describe: () => Benchmark | Promise<Benchmark>) =>
    benchmarks.run(benchmarks.picked ?? "", describe);
  const speed = (): Benchmark => ({
    kind: "speed",
    prompt_tokens: number("Prompt tokens"),
    reply_tokens: null,
    batch: number("Batch"),
  });

  async function accuracy(chosen?: File): Promise<Benchmark> {
    const file = chosen ? { name: chosen.name, base64: await readAsBase64(chosen) } : null;
    return {
      kind: "accuracy",
      file,
      // Both fields belong to the generated questions. A file is asked whole.
      seed: file ? null : number("Seed"),
      limit: file ? null : number("Questions"),
      max_tokens: null,
      thinks: null,
    };
  }

  async function runFile({ currentTarget: input }: { currentTarget: HTMLInputElement }) {
    const file = input.files?.[0];
    if (file) await run(() => accuracy(file));
    // Otherwise picking the same file again would not count as a change.
    input.value = "";
  }
</script>

{#snippet option(label: keyof typeof fields, placeholder: string)}
  <label class="inline caption"
    >{label}<input
      class="field"
      data-testid="trial-{label.toLowerCase().replace(' ', '-')}"
      {placeholder}
      bind:value={fields[label]}
      oninput={() => (benchmarks.problem = null)}
    /></label
  >
{/snippet}

{#snippet progress({ step, done, total }: Progress)}
  <div class="inline progress" data-testid="trial-progress">
    <div class="stack grow">
      <div class="inline caption">
        <span class="grow truncate">{step}</span>{total > 0 ? `${done} of ${total}` : ""}
      </div>
      <Bar label="Progress" value={done > 0 ? fraction(done, total) : null} />
    </div>
    <button
      class="button"
      data-testid="cancel-trial"
      onclick={() => shell.attempt(commands.cancelBenchmark)}>Cancel</button
    >
  </div>
{/snippet}

<Screen title="Benchmarks">
  {#snippet tools()}
    {#if model}<ModelSelect
        models={overview.models}
        testid="trial-model"
        disabled={benchmarks.running !== null}
        bind:value={
          () => benchmarks.picked,
          (name) => ([benchmarks.picked, benchmarks.problem] = [name, null])
        }
      />{/if}
  {/snippet}

  {#if overview.models.length === 0}
    <FirstRun starters={overview.starters} />
  {:else}
    <div class="scroller">
      <div class="column">
        <Group
          title="Measure"
          note="The model is used as it is loaded. No model is unloaded to make room."
        >
          <Row label="Speed" hint="Prefill, decode, a batch and a cached follow-up">
            {@render option("Prompt tokens", "512")}{@render option("Batch", "4")}
            <button
              class="button"
              data-testid="run-speed"
              aria-label="Run the speed benchmark"
              disabled={blocked}
              onclick={() => run(speed)}>Run</button
            >
          </Row>
          <Row label="Accuracy" hint="Generated questions, with pictures for a VLM">
            {@render option("Questions", model?.kind === "vlm" ? "50" : "20")}{@render option(
              "Seed",
              "0",
            )}
            <button
              class="button"
              data-testid="run-accuracy"
              aria-label="Run the accuracy benchmark"
              disabled={blocked}
              onclick={() => run(() => accuracy())}>Run</button
            >
          </Row>
          <Row
            label="Your own questions"
            hint="JSONL or CSV, in the form of MMLU or GSM8K. All are asked."
          >
            <input
              type="file"
              hidden
              data-testid="question-file"
              bind:this={picker}
              onchange={runFile}
            />
            <button class="button" disabled={blocked} onclick={() => picker?.click()}
              >Choose a file…</button
            >
          </Row>
          <Row label="Doctor" hint="Checks that this machine computes correctly">
            <button
              class="button"
              data-testid="run-doctor"
              aria-label="Run the doctor"
              {disabled}
              onclick={() => run(() => ({ kind: "doctor" }))}>Run</button
            >
          </Row>
        </Group>
        {#if benchmarks.running}
          {@render progress(benchmarks.running)}
        {:else if benchmarks.problem}
          <Banner
            tone="problem"
            testid="trial-problem"
            text={benchmarks.problem}
            ondismiss={() => (benchmarks.problem = null)}
          />
        {/if}
        {#each benchmarks.outcomes as outcome (outcome)}<OutcomeView {outcome} />{/each}
      </div>
    </div>
  {/if}
</Screen>

<style>
  label input {
    width: 58px;
  }
  .progress {
    gap: 14px;
    padding: 0 12px;
  }
</style>
