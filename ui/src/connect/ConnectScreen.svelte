<script lang="ts">
  import Unplug from "@lucide/svelte/icons/unplug";
  import Screen from "../app/Screen.svelte";
  import { findModel } from "../app/backend.svelte";
  import { shell } from "../app/shell.svelte";
  import type { Overview } from "../bindings";
  import Group from "../controls/Group.svelte";
  import Placeholder from "../controls/Placeholder.svelte";
  import Row from "../controls/Row.svelte";
  import { canChat, isUsable, readiest } from "../models/status";
  import Addresses from "./Addresses.svelte";
  import AgentSetup from "./AgentSetup.svelte";
  import { picked } from "./picked.svelte";

  let { overview }: { overview: Overview } = $props();
  const models = $derived(overview.models.filter((model) => canChat(model) && isUsable(model)));

  $effect.pre(() => {
    const id = findModel(picked.model)?.id;
    if (models.some((model) => model.id === id)) return;
    picked.model =
      (models.find(({ settings }) => settings.is_default) ?? readiest(models))?.id ?? null;
  });
</script>

<Screen title="Connect">
  {#if overview.api_address === null}
    <Placeholder
      Icon={Unplug}
      title="The API is off"
      text="Agents and other apps cannot reach your models until Perch has a free port."
    >
      <button
        class="button primary"
        data-testid="connect-settings"
        onclick={() => (shell.screen = "settings")}>Open Settings</button
      >
    </Placeholder>
  {:else}
    <div class="scroller">
      <div class="column">
        {#if models.length > 0}
          <AgentSetup overview={{ ...overview, models }} />
        {:else}
          <Group title="Coding agents">
            <Row
              label="No model can chat yet"
              hint="Claude Code, Codex and OpenCode need an LLM or a VLM"
            >
              <button
                class="button primary"
                data-testid="connect-get-models"
                onclick={() => (shell.screen = "discover")}>Get Models</button
              >
            </Row>
          </Group>
        {/if}
        <Addresses
          openaiAddress={overview.api_address}
          apiKey={overview.server.api_key ?? null}
          model={picked.model}
        />
      </div>
    </div>
  {/if}
</Screen>
