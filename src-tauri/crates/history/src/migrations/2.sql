-- A chat becomes a tree. A message follows a reply, and its versions share that parent; a reply's
-- versions share a message. Among versions, the one with the highest `chosen` is shown.
-- The links are no foreign keys, because SQLite cascades a deletion only 1,000 levels deep.
CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE,
    parent INTEGER,
    chosen INTEGER NOT NULL DEFAULT 1,
    withholds_images INTEGER NOT NULL DEFAULT 0,
    images TEXT NOT NULL,
    recap TEXT,
    text TEXT NOT NULL
);
CREATE TABLE replies (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE,
    message INTEGER NOT NULL,
    chosen INTEGER NOT NULL DEFAULT 1,
    -- The reply that it was asked for together with.
    beside INTEGER,
    is_empty INTEGER NOT NULL DEFAULT 1,
    is_setback INTEGER NOT NULL DEFAULT 0,
    model TEXT NOT NULL,
    summary TEXT,
    failure TEXT,
    steps TEXT NOT NULL DEFAULT '[]'
);
CREATE INDEX messages_by_parent ON messages (chat, parent);
CREATE INDEX replies_by_message ON replies (chat, message);
CREATE INDEX unfinished_replies ON replies (id) WHERE summary IS NULL AND failure IS NULL;

INSERT INTO messages (id, chat, parent, withholds_images, images, text)
SELECT rowid, chat, lag(rowid) OVER (PARTITION BY chat ORDER BY position), withholds_images,
    (SELECT json_group_array(id) FROM (
        SELECT id FROM images WHERE chat = exchanges.chat AND position = exchanges.position ORDER BY rank
    )),
    text
FROM exchanges;

-- Format 1 kept no error codes. The two with remedies of their own are told by their words.
INSERT INTO replies (id, chat, message, is_empty, model, summary, failure, steps)
SELECT rowid, chat, rowid, reasoning = '' AND reply = '', model, summary,
    CASE WHEN failure NOT NULL THEN json_object('message', failure, 'code', CASE
        WHEN failure LIKE '%cannot see images%' THEN 'vision_unavailable'
        WHEN failure LIKE '%context window is%' OR failure LIKE '%this model''s context%' THEN 'context_length_exceeded'
        ELSE 'unexpected'
    END) END,
    json_array(json_object('reasoning', reasoning, 'text', reply, 'calls', json_array()))
FROM exchanges;

-- A chat with an empty title has no message yet.
ALTER TABLE chats ADD COLUMN options TEXT NOT NULL DEFAULT '{}';
ALTER TABLE chats ADD COLUMN draft TEXT NOT NULL DEFAULT '{"text": "", "images": [], "edits": {}}';
ALTER TABLE chats ADD COLUMN is_unseen INTEGER NOT NULL DEFAULT 0;
UPDATE chats SET options = json_object(
    'model', (SELECT model FROM exchanges WHERE chat = chats.id ORDER BY position DESC LIMIT 1)
);
DROP TABLE exchanges;

DELETE FROM images WHERE chat IS NULL;
DROP INDEX images_by_place;
ALTER TABLE images DROP COLUMN position;
ALTER TABLE images DROP COLUMN rank;
ALTER TABLE images ADD COLUMN is_sent INTEGER NOT NULL DEFAULT 0;
UPDATE images SET is_sent = 1;
CREATE INDEX images_by_chat ON images (chat);
