-- Documents, recordings and videos. Their bytes are in the folder `attachments`, under `stored_as`.
CREATE TABLE files (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE,
    is_sent INTEGER NOT NULL DEFAULT 0,
    name TEXT NOT NULL,
    stored_as TEXT NOT NULL,
    facts TEXT NOT NULL,
    outline TEXT NOT NULL,
    choice TEXT NOT NULL,
    transcript TEXT
);
CREATE INDEX files_by_chat ON files (chat);
ALTER TABLE messages ADD COLUMN files TEXT NOT NULL DEFAULT '[]';
