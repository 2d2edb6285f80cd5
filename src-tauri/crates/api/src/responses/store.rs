//! Recent responses, for `previous_response_id` and `item_reference`. They live in memory.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use perch_pool::{Code, Conversation, Result};
use serde_json::{Map, Value};

const MAX_RESPONSES: usize = 256;
const MAX_BYTES: usize = 128 << 20;
/// Nor do they take more than this fraction of the memory ceiling.
const SHARE_OF_CEILING: u64 = 16;
const FILE_DISCOUNT: usize = 32;
/// A parsed value of an earlier tool call, with its key.
const BYTES_PER_VALUE: usize = 160;

pub(super) struct Stored {
    id: String,
    /// As text, which is far smaller than its tree.
    pub response: String,
    /// Each output item as text, with its id.
    items: Vec<(String, String)>,
    /// All of it so far, without the instructions.
    pub conversation: Conversation,
    bytes: usize,
}

/// Least recently used first.
#[derive(Clone, Default)]
pub(crate) struct Store(Arc<Mutex<VecDeque<Arc<Stored>>>>);

impl Store {
    /// The newest stays, whatever its size.
    pub(super) fn put(&self, response: &Value, conversation: Conversation, ceiling: u64) {
        let most = MAX_BYTES.min((ceiling / SHARE_OF_CEILING) as usize);
        let images: usize = conversation.images().map(|image| image.bytes().len()).sum();
        // Files are on disk, which is not without end either.
        let files: usize =
            conversation.files().map(|file| file.facts.size as usize / FILE_DISCOUNT).sum();
        let fields = conversation.messages.iter().flat_map(|message| message.fields.values());
        let nodes = fields.map(count_values).sum::<usize>() * BYTES_PER_VALUE;
        let id_of = |value: &Value| value["id"].as_str().unwrap_or_default().to_owned();
        let output = response["output"].as_array().into_iter().flatten();
        let items: Vec<_> = output.map(|item| (id_of(item), item.to_string())).collect();
        let (id, response) = (id_of(response), response.to_string());
        let texts = response.len() + items.iter().map(|(_, item)| item.len()).sum::<usize>();
        let bytes = images + files + conversation.text_bytes() + nodes + texts;
        let mut stored = self.0.lock();
        stored.push_back(Arc::new(Stored { id, response, items, conversation, bytes }));
        while stored.len() > MAX_RESPONSES
            || stored.len() > 1 && stored.iter().map(|each| each.bytes).sum::<usize>() > most
        {
            stored.pop_front();
        }
    }

    /// An output item of any stored response.
    pub(super) fn item(&self, id: &str) -> Option<Map<String, Value>> {
        let stored = self.0.lock();
        let (_, item) = stored.iter().flat_map(|each| &each.items).find(|(own, _)| own == id)?;
        serde_json::from_str(item).ok()
    }

    pub(super) fn remove(&self, id: &str) -> Result<Arc<Stored>> {
        take(&mut self.0.lock(), id)
    }

    pub(super) fn get(&self, id: &str) -> Result<Arc<Stored>> {
        let mut stored = self.0.lock();
        take(&mut stored, id).inspect(|found| stored.push_back(found.clone()))
    }
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(fields) => fields.values().map(count_values).sum(),
        _ => 0,
    }
}

fn take(stored: &mut VecDeque<Arc<Stored>>, id: &str) -> Result<Arc<Stored>> {
    let index = stored.iter().position(|each| each.id == id);
    index.and_then(|index| stored.remove(index)).ok_or_else(|| gone(id))
}

fn gone(id: &str) -> perch_pool::Failure {
    Code::ResponseNotFound.because(format!(
        "There is no response \"{id:.80}\". Perch keeps the last {MAX_RESPONSES} until it quits; send the whole conversation instead."
    ))
}
