//! The model that a benchmark runs on, and the requests that are sent to it.

use perch_pool::{
    ChatRequest, Code, Conversation, Delta, Kind, Message, ModelInfo, ModelSettings, ModelState,
    Pool, Result, Role, Summary, Ticket, TokenChoice,
};

const WORDS: &str = "river morning stone garden letter window winter market bridge candle forest \
    harbour music paper cloud orange ladder valley kitchen engine summer island pencil thunder";

pub(crate) struct Target {
    pub pool: Pool,
    /// `MODEL`, or `MODEL:PROFILE`.
    pub name: String,
    pub info: ModelInfo,
    pub window: usize,
}

pub(crate) struct Answer {
    pub text: String,
    pub tokens: Vec<TokenChoice>,
    pub summary: Summary,
}

impl Target {
    pub async fn find(pool: &Pool, name: &str) -> Result<Self> {
        let (info, profile) = (pool.model(name).await?, pool.catalog().profile(name));
        let narrowed = profile.as_ref().and_then(|(_, settings)| settings.max_context_window);
        let window = info.context_window().into_iter().chain(narrowed).min().unwrap_or(u32::MAX);
        let name = profile.map_or(info.id.clone(), |(name, _)| name);
        Ok(Self { pool: pool.clone(), name, info, window: window as usize })
    }

    pub fn chats(&self) -> bool {
        matches!(self.info.kind, Kind::Llm | Kind::Vlm)
    }

    pub async fn load_for_chat(&self) -> Result<()> {
        if !self.chats() && self.info.state != ModelState::Failed {
            let name = &self.name;
            return Err(Code::InvalidRequest
                .because(format!("{name} writes no text. A benchmark needs an LLM or a VLM.")));
        }
        self.pool.load_beside_others(&self.name).await
    }

    /// Greedy, and with no thinking.
    pub fn request(&self, messages: Vec<Message>, max_tokens: usize) -> ChatRequest {
        ChatRequest {
            model: self.name.clone(),
            conversation: Conversation::new(messages),
            options: ModelSettings {
                max_tokens: Some(max_tokens as u32),
                temperature: Some(0.0),
                enable_thinking: Some(false),
                ..ModelSettings::default()
            },
            ticket: Ticket::default().sparing(),
            ..ChatRequest::default()
        }
    }

    pub async fn ask(&self, request: ChatRequest) -> Result<Answer> {
        let (deltas, tokens, summary) = self.pool.chat(request).await?.whole().await?;
        let text = |delta| if let Delta::Text(text) = delta { Some(text) } else { None };
        Ok(Answer { text: deltas.into_iter().filter_map(text).collect(), tokens, summary })
    }

    /// A message of about `tokens` tokens that no cache has seen.
    pub async fn fresh_message(&self, tokens: usize) -> Result<Message> {
        let words: Vec<_> = WORDS.split(' ').collect();
        let list: Vec<_> = (0..tokens).map(|_| words[fastrand::usize(..words.len())]).collect();
        let text = format!(
            "{}. Write a long story with these words: {}",
            fastrand::u32(..),
            list.join(" ")
        );
        let mut ids =
            self.pool.tokenize(&Ticket::default().sparing(), &self.name, text, false).await?;
        ids.truncate(tokens);
        Ok(Message::text(
            Role::User,
            self.pool.detokenize(&Ticket::default().sparing(), &self.name, ids).await?,
        ))
    }
}

/// The conversation after one more turn.
pub(crate) fn follow_up(first: Message, reply: &str) -> Vec<Message> {
    vec![first, Message::text(Role::Assistant, reply), Message::text(Role::User, "Go on.")]
}
