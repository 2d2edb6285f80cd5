import { Query } from "../app/query.svelte";
import { shell } from "../app/shell.svelte";
import { commands, type Imported, type OtherApps } from "../bindings";

/** What LM Studio and oMLX have on this machine. */
class OtherAppsOffer {
  readonly found = new Query<OtherApps>();
  readonly imported = new Query<Imported>();
  /** The first model ends the first run's page, so what that page offered moves to a banner. */
  outlivesFirstRun = $state(false);

  look(): Promise<void> {
    return this.found.ask(commands.otherApps);
  }

  async add(path: string): Promise<void> {
    await shell.attempt(() => commands.addFolder(path));
    // An earlier import skipped the models that were not listed yet.
    this.imported.clear();
    await this.look();
  }

  importSettings(): Promise<void> {
    return this.imported.ask(commands.importOmlxSettings);
  }
}

export const otherApps = new OtherAppsOffer();
