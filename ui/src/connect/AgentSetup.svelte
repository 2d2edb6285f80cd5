<script lang="ts">
  import { Query } from "../app/query.svelte";
  import { commands, type Agent, type Connection, type Overview } from "../bindings";
  import Banner from "../controls/Banner.svelte";
  import Bar from "../controls/Bar.svelte";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";
  import { formatCount } from "../format";
  import ModelSelect from "../models/ModelSelect.svelte";
  import Command from "./Command.svelte";
  import { picked } from "./picked.svelte";

  const AGENTS: Record<Agent, string> = {
    claude: "Claude Code",
    codex: "Codex",
    opencode: "OpenCode",
  };

  /** Its `models` are those that an agent can use. */
  let { overview }: { overview: Overview } = $props();
  const query = new Query<Connection>();
  const connection = $derived(query.value);

  function ask() {
    const { agent, model } = picked;
    if (model !== null) void query.ask(() => commands.connection(agent, model));
  }

  // The address, the key and the model's settings all come with the overview.
  $effect(() => {
    if (overview.api_address) ask();
  });

  function describe({ context_window: window, sees_images }: Connection): string {
    const input = sees_images ? "Text and images" : "Text only";
    return window === null ? input : `${input}, ${formatCount(window)} tokens of context`;
  }
</script>

<Group title="Coding agents" note="The agent’s own configuration stays as it is.">
  <Row label="Agent" control="connect-agent">
    <select class="field" id="connect-agent" data-testid="connect-agent" bind:value={picked.agent}>
      {#each Object.entries(AGENTS) as [agent, title] (agent)}
        <option value={agent}>{title}</option>
      {/each}
    </select>
  </Row>
  <Row label="Model" hint={connection ? describe(connection) : undefined}>
    <ModelSelect models={overview.models} testid="connect-model" bind:value={picked.model} />
  </Row>
  <div class="stack steps">
    {#if connection}
      {#if connection.warning}<Banner
          tone="warning"
          testid="connect-warning"
          text={connection.warning}
        />{/if}
      <p>Run this in Terminal, in your project’s folder</p>
      <Command text={connection.launch} label="Copy the launch command" testid="launch-command" />
      <details>
        <summary data-testid="show-install">Install {AGENTS[picked.agent]}</summary>
        <Command
          text={connection.install}
          label="Copy the install command"
          testid="install-command"
        />
      </details>
      <details>
        <summary data-testid="show-manual">Start it without the perch command</summary>
        <Command
          text={connection.manual}
          shown={connection.manual_shown}
          label="Copy the full command"
          testid="manual-command"
        />
      </details>
    {:else if query.problem}
      <Banner tone="problem" text={query.problem}>
        <button class="button" onclick={ask}>Retry</button>
      </Banner>
    {:else}
      <Bar label="Preparing the command" value={null} />
    {/if}
  </div>
</Group>

<style>
  select {
    flex: 0 1 230px;
  }
  .steps {
    gap: 8px;
    padding: 10px 0 12px;
  }
  summary {
    width: fit-content;
    border-radius: 4px;
    color: var(--muted);
  }
  details[open] summary {
    margin-bottom: 6px;
  }
</style>
