<!-- A modal question. It closes once its action has succeeded, and shows why if that fails. -->
<script lang="ts">
  import type { Snippet } from "svelte";
  import { toFailure } from "../failure";

  type Props = {
    title: string;
    text?: string;
    action: string;
    destructive?: boolean;
    onconfirm: () => Promise<unknown>;
    onclose: () => void;
    children?: Snippet;
  };
  let { title, text, action, destructive = false, onconfirm, onclose, children }: Props = $props();
  let dialog: HTMLDialogElement;
  let problem = $state<string | null>(null);
  let working = $state(false);

  $effect(() => dialog.showModal());

  async function submit(event: SubmitEvent) {
    event.preventDefault();
    working = true;
    try {
      await onconfirm();
      // What was confirmed may have taken this sheet away.
      dialog?.close();
    } catch (thrown) {
      problem = toFailure(thrown).message;
    }
    working = false;
  }
</script>

<dialog bind:this={dialog} aria-label={title} {onclose}>
  <form class="stack" onsubmit={submit} oninput={() => (problem = null)}>
    <h2>{title}</h2>
    {#if text}<p class="caption">{text}</p>{/if}
    {@render children?.()}
    {#if problem}<p class="caption danger selectable" role="alert">{problem}</p>{/if}
    <footer class="inline">
      <button class="button" type="button" onclick={() => dialog.close()}>Cancel</button>
      <button class={["button primary", { destructive }]} data-testid="confirm" disabled={working}
        >{action}</button
      >
    </footer>
  </form>
</dialog>

<style>
  dialog {
    width: 420px;
    margin: 18vh auto auto;
    padding: 20px;
    border: 1px solid var(--edge);
    border-radius: 12px;
    background: var(--page);
    box-shadow: 0 16px 48px rgb(0 0 0 / 28%);
    color: inherit;
    overflow-wrap: anywhere;
  }
  dialog::backdrop {
    background: rgb(0 0 0 / 22%);
  }
  form {
    gap: 10px;
  }
  h2 {
    font-size: 14px;
  }
  footer {
    justify-content: flex-end;
    margin-top: 6px;
  }
  .primary.destructive {
    background: #cf2318;
  }
</style>
