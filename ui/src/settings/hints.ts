export const FLAGGED = "Set on the command line";
