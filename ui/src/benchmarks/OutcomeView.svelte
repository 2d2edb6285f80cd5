<script lang="ts">
  import CircleCheck from "@lucide/svelte/icons/circle-check";
  import CircleMinus from "@lucide/svelte/icons/circle-minus";
  import CircleX from "@lucide/svelte/icons/circle-x";
  import type { Outcome } from "../bindings";
  import CopyButton from "../controls/CopyButton.svelte";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import { fraction } from "../format";

  const TITLES = { speed: "Speed of", accuracy: "Accuracy of", doctor: "Doctor, with" };
  const MARKS = {
    pass: { Icon: CircleCheck, color: "var(--accent)", label: "Passed" },
    fail: { Icon: CircleX, color: "var(--danger)", label: "Failed" },
    skip: { Icon: CircleMinus, color: "var(--muted)", label: "Skipped" },
  };
  const MISTAKES_SHOWN = 50;
  let { outcome }: { outcome: Outcome } = $props();
  const report = $derived(outcome.report);
  const mistakes = $derived(
    report.kind === "accuracy" ? report.answers.filter((answer) => !answer.is_correct) : [],
  );
</script>

{#snippet mark({ Icon, color }: (typeof MARKS)["pass"])}<Icon size={16} {color} />{/snippet}

<div data-testid="outcome" data-kind={report.kind}>
  <Group title="{TITLES[report.kind]} {outcome.model}">
    {#if report.kind === "speed"}
      {#each report.measures as { name, value, unit, detail } (name)}
        <Row label={name} hint={detail} value="{value?.toFixed(1)} {unit}" />
      {/each}
    {:else if report.kind === "accuracy"}
      {#each [report.overall, ...(report.categories.length > 1 ? report.categories : [])] as { name, correct, total }, index (index)}
        <Row
          label={name}
          hint={index === 0 ? [`${report.source}.`, ...report.notes].join(" ") : undefined}
          value="{correct} of {total} · {Math.round(100 * fraction(correct, total))}%"
        />
      {/each}
      {#if mistakes.length > 0}
        <details>
          <summary
            >Wrong answers{mistakes.length > MISTAKES_SHOWN
              ? ` (the first ${MISTAKES_SHOWN})`
              : ""}</summary
          >
          {#each mistakes.slice(0, MISTAKES_SHOWN) as { prompt, expected, reply }, index (index)}
            <Row label={prompt} hint="Expected {expected}. It replied: {reply}" />
          {/each}
        </details>
      {/if}
    {:else}
      {#each report.checks as { name, status, detail }, index (index)}
        <Row label={name} hint={detail} value={MARKS[status].label}
          >{@render mark(MARKS[status])}</Row
        >
      {/each}
    {/if}
    <Row label="Report" hint="As text, to paste into a note or a bug report"
      ><CopyButton text={outcome.text} label="Copy the report" testid="copy-report" /></Row
    >
  </Group>
</div>

<style>
  summary {
    padding: 10px 0;
  }
</style>
