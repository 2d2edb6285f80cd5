//! A chat's images. Their bytes go into the history, and the window gets ids and thumbnails.

use perch_history::Attachment;
use perch_pool::{Failure, ImageFile, Result, blocking};

use crate::Chats;

/// Sharp on a Retina screen at the size that the chat shows.
const THUMBNAIL_SIDE: u32 = 480;

impl Chats {
    pub async fn attach(
        &self,
        chat: u32,
        name: String,
        read: impl FnOnce() -> Result<ImageFile> + Send + 'static,
    ) -> Result<Attachment> {
        let named = |failure: Failure| failure.about(&name);
        let file = blocking(read).await?.map_err(named)?;
        let thumbnail = self.0.pool.thumbnail(file.clone(), THUMBNAIL_SIDE).await.map_err(named)?;
        let size = file.size();
        let attachment =
            Attachment { id: 0, name, width: size.width, height: size.height, thumbnail };
        self.stored(move |history| history.add_image(chat, attachment, file.bytes())).await
    }

    pub async fn image(&self, id: u32) -> Result<ImageFile> {
        Ok(ImageFile::new(self.stored(move |history| history.image(id)).await?)?)
    }
}
