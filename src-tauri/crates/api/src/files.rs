//! `/v1/files`: uploads that later requests name by id. They are temporary files, kept until Perch quits.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use perch_pool::{AttachedFile, Code, MAX_FILE_BYTES, Result};
use serde_json::{Value, json};

use crate::blocks::{random_id, unix_time};
use crate::error::ApiError;
use crate::form::Form;

const MAX_FILES: usize = 256;
const MAX_BYTES: u64 = 2 * MAX_FILE_BYTES;

/// Each file with its entry, least recently used first.
#[derive(Clone, Default)]
pub(crate) struct Store(Arc<Mutex<VecDeque<(Value, AttachedFile)>>>);

impl Store {
    fn take(&self, id: &str, keeps: bool) -> Result<(Value, AttachedFile)> {
        let mut stored = self.0.lock();
        let index = stored.iter().position(|(entry, _)| entry["id"] == id);
        let found = index.and_then(|index| stored.remove(index)).ok_or_else(|| {
            Code::InvalidAttachment.because(format!(
                "There is no upload \"{id:.80}\". Perch keeps the last {MAX_FILES} until it quits; send the file again."
            ))
        })?;
        stored.extend(keeps.then(|| found.clone()));
        Ok(found)
    }

    pub fn get(&self, id: &str) -> Result<AttachedFile> {
        self.take(id, true).map(|(_, file)| file)
    }
}

fn answer(found: Result<Value>) -> Response {
    match found {
        Ok(entry) => Json(entry).into_response(),
        Err(failure) => (StatusCode::NOT_FOUND, ApiError(failure)).into_response(),
    }
}

pub(crate) async fn upload(State(store): State<Store>, form: Form) -> Json<Value> {
    let entry = json!({
        "id": format!("file-{}", random_id()),
        "object": "file",
        "bytes": form.file.facts.size,
        "created_at": unix_time(),
        "filename": form.file.name,
        "purpose": format!("{:.40}", form.text("purpose").unwrap_or("user_data")),
        "status": "processed",
    });
    let mut stored = store.0.lock();
    stored.push_back((entry.clone(), form.file));
    while stored.len() > MAX_FILES
        || stored.iter().map(|own| own.1.facts.size).sum::<u64>() > MAX_BYTES
    {
        stored.pop_front();
    }
    Json(entry)
}

pub(crate) async fn list(State(store): State<Store>) -> Json<Value> {
    let entries: Value = store.0.lock().iter().rev().map(|(entry, _)| entry.clone()).collect();
    Json(json!({"object": "list", "data": entries, "has_more": false}))
}

pub(crate) async fn read(State(store): State<Store>, Path(id): Path<String>) -> Response {
    answer(store.take(&id, true).map(|(entry, _)| entry))
}

pub(crate) async fn delete(State(store): State<Store>, Path(id): Path<String>) -> Response {
    answer(store.take(&id, false).map(|_| json!({"id": id, "object": "file", "deleted": true})))
}
