<!-- A form whose Save button, and the outcome of saving, stay in view while it scrolls. -->
<script lang="ts">
  import type { Snippet } from "svelte";
  import { overview } from "../app/backend.svelte";
  import { toFailure } from "../failure";

  type Props = {
    edited: boolean;
    testid: string;
    save: () => Promise<unknown>;
    /** Drops the edits, so that the fields show what the back end holds. */
    revert: () => void;
    children: Snippet;
  };
  let { edited, testid, save, revert, children }: Props = $props();
  let phase = $state<"editing" | "saving" | "saved">("editing");
  let problem = $state<string | null>(null);

  function discard() {
    problem = null;
    revert();
  }

  async function submit(event: SubmitEvent) {
    event.preventDefault();
    phase = "saving";
    try {
      await save();
      await overview.refresh();
      discard();
      phase = "saved";
    } catch (thrown) {
      problem = toFailure(thrown).message;
      phase = "editing";
    }
  }
</script>

<!-- Spell checking is off because it also curls the quotes in JSON. -->
<form onsubmit={submit} spellcheck="false" autocomplete="off" autocapitalize="off">
  <div class="groups">{@render children()}</div>
  <footer class={["inline", { edited }]}>
    <p class={["caption grow selectable", { danger: problem }]} role="status">
      {problem ?? (phase === "saved" && !edited ? "Saved" : "")}
    </p>
    <button class="button" type="button" disabled={!edited} onclick={discard}>Revert</button>
    <button class="button primary" data-testid={testid} disabled={!edited || phase === "saving"}
      >Save</button
    >
  </footer>
</form>

<style>
  .groups {
    display: grid;
    gap: 22px;
  }
  .groups :global(.field) {
    scroll-margin-bottom: 60px;
  }
  footer {
    margin: 0 -4px -10px;
    padding: 10px 4px;
    background: var(--page);
  }
  .edited {
    position: sticky;
    bottom: 0;
  }
</style>
