//! A chat's documents, recordings and videos. The history keeps a copy of each.

use std::fs;
use std::path::PathBuf;

use perch_history::{Attachment, FileChoice, FileInfo, FileOutline, StoredFile};
use perch_pool::{
    AttachedFile, Code, Failure, FileContents, FileCost, FileFormat, FileOptions, ImageFile,
    PageRanges, Result, blocking,
};
use serde::Serialize;
use specta::Type;
use tempfile::NamedTempFile;

use crate::Chats;

#[derive(Debug, Clone, Serialize, Type)]
#[serde(tag = "kind", content = "attachment", rename_all = "lowercase")]
pub enum Attached {
    Image(Attachment),
    File(FileInfo),
}

fn unsaved(error: impl std::fmt::Display) -> Failure {
    Code::StorageError.because(format!("The file cannot be saved with the chat: {error}."))
}

impl Chats {
    /// Whatever the file at `path` is. It is read once now, so that a fault shows before it is sent.
    pub async fn attach_path(&self, chat: u32, name: String, path: PathBuf) -> Result<Attached> {
        let (named, source) =
            (|failure: Failure| failure.about(&name), (path.clone(), name.clone()));
        let format = blocking(move || FileFormat::of(&source.0, &source.1)).await?;
        if format.map_err(|error| named(error.into()))? == FileFormat::Image {
            return self
                .attach(chat, name, move || Ok(ImageFile::read(&path)?))
                .await
                .map(Attached::Image);
        }
        self.attach_file(chat, name.clone(), path).await.map(Attached::File).map_err(named)
    }

    async fn attach_file(&self, chat: u32, name: String, source: PathBuf) -> Result<FileInfo> {
        let folder = self.stored(|history| history.folder().map(PathBuf::from)).await?;
        let copy = move || {
            // The copy is deleted unless it is kept below. APFS shares its blocks if the name is free.
            let copy =
                NamedTempFile::with_prefix_in("file-", folder).map_err(unsaved)?.into_temp_path();
            fs::remove_file(&copy).and_then(|()| fs::copy(source, &copy)).map_err(unsaved)?;
            Result::Ok((AttachedFile::open(&copy, &name)?, copy))
        };
        let (file, copy) = blocking(copy).await??;
        let FileContents { pages, seconds, has_pictures, has_sound } =
            self.0.pool.examine_file(&file).await?;
        let outline =
            FileOutline { size_bytes: file.facts.size, pages, seconds, has_pictures, has_sound };
        let info = FileInfo { name: file.name, outline, ..FileInfo::default() };
        let stored =
            StoredFile { info, path: copy.to_path_buf(), facts: serde_json::json!(file.facts) };
        let info = self.stored(move |history| history.add_file(chat, stored)).await?;
        copy.keep().map_err(unsaved).map(|_| info)
    }

    pub(crate) async fn file(&self, id: u32) -> Result<(AttachedFile, FileOutline)> {
        let StoredFile { info, path, facts } = self.stored(move |history| history.file(id)).await?;
        let FileInfo { name, outline, choice, transcript, .. } = info;
        let mut file =
            AttachedFile::known(path, &name, serde_json::from_value(facts).map_err(unsaved)?);
        let pages = choice.pages.as_deref().map(str::parse).transpose()?;
        file.options = FileOptions { pages, is_text_only: choice.is_text_only, transcript };
        Ok((file, outline))
    }

    pub async fn file_cost(&self, model: &str, id: u32) -> Result<FileCost> {
        self.0.pool.file_cost(model, &self.file(id).await?.0).await
    }

    pub async fn choose_of_file(&self, id: u32, mut choice: FileChoice) -> Result<FileInfo> {
        let count = self.file(id).await?.1.pages.unwrap_or(0);
        if let Some(typed) = choice.pages.take().filter(|own| !own.trim().is_empty()) {
            let pages: PageRanges = typed.parse()?;
            choice.pages = (pages.numbers(count)?.len() < count).then(|| pages.to_string());
        }
        self.stored(move |history| {
            history.set_file_choice(id, &choice).and_then(|()| Ok(history.file(id)?.info))
        })
        .await
    }

    /// The transcript is kept with the file. Deleting the file or its chat ends the work.
    pub async fn transcribe(&self, id: u32, progress: impl Fn(f32) + Sync) -> Result<FileInfo> {
        let mut deletions = self.0.files_deleted.subscribe();
        let (file, report) = (self.file(id).await?.0, |share, _: &[_]| progress(share));
        let deleted =
            async { while deletions.changed().await.is_ok() && self.file(id).await.is_ok() {} };
        let text = tokio::select! {
            text = self.0.pool.transcribe_for_chat(&file, &report) => text?,
            () = deleted => return Err(Code::Cancelled.because("The file was removed.")),
        };
        self.stored(move |history| {
            history.set_transcript(id, &text).and_then(|()| Ok(history.file(id)?.info))
        })
        .await
    }

    /// Deletes a file that was attached and not sent.
    pub async fn discard_file(&self, id: u32) -> Result<()> {
        self.stored(move |history| history.discard_file(id)).await?;
        self.0.files_deleted.send_replace(());
        Ok(())
    }
}
