<script lang="ts">
  import CopyButton from "../controls/CopyButton.svelte";
  import Group from "../controls/Group.svelte";
  import Row from "../controls/Row.svelte";

  type Props = { openaiAddress: string; apiKey: string | null; model: string | null };
  let { openaiAddress, apiKey, model }: Props = $props();
  const root = $derived(openaiAddress.replace(/\/v1$/, ""));
  const addresses = $derived(
    Object.entries({ OpenAI: openaiAddress, Anthropic: root, Ollama: root }),
  );
</script>

<Group title="Other apps" note="Give an app the address for the API that it speaks.">
  {#each addresses as [api, address] (api)}
    <Row label="{api} API" value={address}>
      <CopyButton
        text={address}
        label="Copy the {api} address"
        testid="copy-address-{api.toLowerCase()}"
      />
    </Row>
  {/each}
  {#if apiKey}
    <Row label="API key" value="••••••••">
      <CopyButton text={apiKey} label="Copy the key" testid="copy-key" />
    </Row>
  {:else}
    <Row label="API key" hint="If an app insists on one, enter anything" value="None needed" />
  {/if}
  {#if model}
    <Row label="Model name" value={model}>
      <CopyButton text={model} label="Copy the model’s name" testid="copy-model-name" />
    </Row>
  {/if}
</Group>
