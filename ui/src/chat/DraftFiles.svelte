<script lang="ts">
  import X from "@lucide/svelte/icons/x";
  import { shell } from "../app/shell.svelte";
  import type { FileChoice } from "../bindings";
  import Bar from "../controls/Bar.svelte";
  import IconButton from "../controls/IconButton.svelte";
  import { toFailure } from "../failure";
  import FileCard from "./FileCard.svelte";
  import type { Draft } from "./draft.svelte";
  import type { DraftFile } from "./draftFile.svelte";

  let { draft }: { draft: Draft } = $props();

  function choose(file: DraftFile, change: Partial<FileChoice>) {
    draft.problems = [];
    file.choose(change).catch((thrown: unknown) => draft.report(toFailure(thrown).message));
  }
</script>

<ul class="stack" aria-label="Attached files">
  {#each draft.files as file (file.id)}
    {#if file.info}
      <li>
        <FileCard
          info={file.info}
          tokens={file.lacksTranscript && !file.info.outline.has_pictures
            ? null
            : file.cost?.tokens}
          status={file.progress === null
            ? null
            : `Transcribing, ${Math.round(100 * file.progress)}%`}
        >
          {#if file.progress !== null}
            <div class="progress" data-testid="transcribing">
              <Bar label="Transcribing {file.info.name}" value={file.progress || null} />
            </div>
          {/if}
          {#if file.info.outline.has_pictures}
            <label class="inline caption">
              <input
                type="checkbox"
                data-testid="text-only"
                checked={file.info.choice.is_text_only}
                onchange={({ currentTarget }) =>
                  choose(file, { is_text_only: currentTarget.checked })}
              />Text alone
            </label>
          {/if}
          {#if (file.info.outline.pages ?? 0) > 1}
            <input
              class="field"
              aria-label="Pages of {file.info.name}"
              title="Which pages to send, as in 1-5, 8"
              placeholder="All pages"
              data-testid="file-pages"
              value={file.info.choice.pages ?? ""}
              onchange={({ currentTarget }) => choose(file, { pages: currentTarget.value })}
            />
          {/if}
          <IconButton
            Icon={X}
            size={14}
            label="Remove {file.info.name}"
            testid="remove-file"
            onclick={() => shell.attempt(() => draft.removeFile(file))}
          />
        </FileCard>
      </li>
    {/if}
  {/each}
</ul>

<style>
  ul {
    gap: 6px;
    max-height: 30vh;
    margin: 2px 2px 6px 0;
    overflow-y: auto;
  }
  li {
    min-width: 0;
  }
  label {
    flex: none;
  }
  .field,
  .progress {
    flex: none;
    width: 96px;
  }
</style>
