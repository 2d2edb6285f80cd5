import { Channel } from "@tauri-apps/api/core";
import { commands, type FileChoice, type FileCost, type FileInfo } from "../bindings";
import { toFailure } from "../failure";

/** A document, a recording or a video that is attached to a draft. */
export class DraftFile {
  readonly id: number;
  /** Null until it has been read back from the history. */
  info = $state.raw<FileInfo | null>(null);
  /** For the chat's model. Null while it is unknown. */
  cost = $state.raw<FileCost | null>(null);
  /** From 0 to 1 while its sound is transcribed. */
  progress = $state<number | null>(null);
  /** Why its sound could not be transcribed. */
  soundProblem = $state<string | null>(null);

  constructor(id: number, info?: FileInfo) {
    this.id = id;
    if (info) this.info = info;
    else
      void commands.fileInfo(id).then(
        (stored) => (this.info = stored),
        () => {},
      );
  }

  get lacksTranscript(): boolean {
    return !!this.info?.outline.has_sound && this.info.transcript === null;
  }

  /** It is a recording, and the model would get nothing of it. */
  get isUnheard(): boolean {
    return this.lacksTranscript && this.progress === null && !this.info?.outline.has_pictures;
  }

  async choose(change: Partial<FileChoice>): Promise<void> {
    if (this.info)
      this.info = await commands.chooseOfFile(this.id, { ...this.info.choice, ...change });
  }

  /** Says whether that worked. */
  async transcribe(): Promise<boolean> {
    const progress = new Channel<number>();
    progress.onmessage = (percent) => {
      if (this.progress !== null) this.progress = percent / 100;
    };
    [this.progress, this.soundProblem] = [0, null];
    try {
      this.info = await commands.transcribeFile(this.id, progress);
      return true;
    } catch (thrown) {
      this.soundProblem = toFailure(thrown).message;
      return false;
    } finally {
      this.progress = null;
    }
  }
}
