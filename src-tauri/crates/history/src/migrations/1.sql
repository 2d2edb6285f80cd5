CREATE TABLE chats (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    title TEXT NOT NULL,
    system_prompt TEXT NOT NULL DEFAULT '',
    updated INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE exchanges (
    chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE,
    position INTEGER NOT NULL,
    text TEXT NOT NULL,
    withholds_images INTEGER NOT NULL DEFAULT 0,
    model TEXT NOT NULL,
    reasoning TEXT NOT NULL DEFAULT '',
    reply TEXT NOT NULL DEFAULT '',
    summary TEXT,
    failure TEXT,
    PRIMARY KEY (chat, position)
);
-- An image of no chat belongs to the draft.
CREATE TABLE images (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    chat INTEGER REFERENCES chats ON DELETE CASCADE,
    position INTEGER,
    rank INTEGER,
    name TEXT NOT NULL,
    width INTEGER NOT NULL,
    height INTEGER NOT NULL,
    thumbnail TEXT NOT NULL
);
CREATE INDEX images_by_place ON images (chat, position);
CREATE TABLE image_files (
    image INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE,
    bytes BLOB NOT NULL
);
