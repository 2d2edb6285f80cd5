//! Messages and images in, tokens and pixels out; tokens back to text. No MLX.

mod added_tokens;
mod attached;
mod calls;
mod constraint;
mod escape;
mod harmony;
mod layout;
mod message;
mod picture;
pub mod processors;
mod prompter;
mod reply;
mod speech;
mod splitter;
mod stack;
mod stop;
mod template;
mod video;
mod vocabulary;

pub use attached::{
    AttachedFile, FileFacts, FileFormat, FileOptions, MAX_FILE_BYTES, PageRanges, starts_with_box,
};
pub use calls::{CallFormat, Tool};
pub use constraint::{Constraint, Demands, OutputFormat, ToolChoice};
pub use harmony::Channel;
pub use image::RgbImage;
pub use layout::{Cut, Filter, ImageProcessor, Layout, Overview, Piece, Size, resize};
pub use message::{Conversation, Message, Part, Role};
#[cfg(target_os = "macos")]
pub use picture::pixels_of;
pub use picture::{ImageFile, MAX_IMAGE_BYTES, decode_base64, decode_base64_file};
pub use prompter::{
    MAX_TEXT_BYTES, Passage, PassageLimit, Prompt, PromptImage, PromptOptions, Prompter, RawInput,
};
pub use reply::Detokenizer;
pub use speech::{
    FRAMES_PER_SECOND, Language, SpecialTokens, SpeechOptions, SpeechTokenizer, TimedTokens,
    WINDOW_FRAMES, split_window,
};
pub use splitter::{Delta, Next, ReplyFormat, Splitter};
pub use stop::StopStrings;
pub use template::ChatTemplate;
pub use video::{FramePosition, Frames, Timing, VideoForm, VideoPlan, VideoTrack, clock};
pub use vocabulary::Vocabulary;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    InvalidImage(String),
    #[error("{0}")]
    InvalidAttachment(String),
    /// A temporary file could not be written.
    #[error("{0}")]
    Storage(String),
    #[error("{0}")]
    InvalidRequest(String),
    #[error("{0}")]
    VisionUnavailable(String),
    #[error("{0}")]
    TooLong(String),
}

pub type Result<T> = std::result::Result<T, Error>;
