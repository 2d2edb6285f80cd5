<script lang="ts">
  type Props = { on: boolean; label: string; testid?: string; onchange: (on: boolean) => void };
  let { on, label, testid, onchange }: Props = $props();
</script>

<button
  type="button"
  role="switch"
  data-testid={testid}
  aria-label={label}
  aria-checked={on}
  onclick={() => onchange(!on)}
></button>

<style>
  button {
    position: relative;
    display: block;
    flex: none;
    width: 32px;
    height: 18px;
    border-radius: 9px;
    background: var(--edge);
    transition: background 0.15s;
  }
  button::after {
    position: absolute;
    inset: 2px auto 2px 2px;
    width: 14px;
    border-radius: 50%;
    background: white;
    box-shadow: 0 1px 2px rgb(0 0 0 / 25%);
    content: "";
    transition: transform 0.15s;
  }
  button[aria-checked="true"] {
    background: var(--accent);
  }
  button[aria-checked="true"]::after {
    transform: translateX(14px);
  }
</style>
