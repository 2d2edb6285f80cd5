//! From a chat's stored exchanges to a request.

use perch_history::{Call, CallState, Chat, ChatOptions, Exchange, Step};
use perch_mcp::{Offer, OfferedTool};
use perch_pool::{
    ChatRequest, Conversation, Kind, Message, ModelSettings, Part, Result, Role, Ticket, Tool,
};
use serde_json::{Map, Value, json};

use crate::Chats;

pub(crate) fn sampling(options: &ChatOptions) -> ModelSettings {
    let effort = |level: &str| Map::from_iter([("reasoning_effort".into(), level.into())]);
    ModelSettings {
        enable_thinking: options.enable_thinking,
        chat_template_kwargs: options.reasoning_effort.as_deref().map(effort),
        max_tokens: options.max_tokens,
        temperature: options.temperature,
        top_p: options.top_p,
        top_k: options.top_k,
        min_p: options.min_p,
        repetition_penalty: options.repetition_penalty,
        presence_penalty: options.presence_penalty,
        ..ModelSettings::default()
    }
}

/// What a request is made from, apart from its exchanges.
pub(crate) struct Setup {
    pub chat: Chat,
    pub model: String,
    pub sees: bool,
    pub context_window: Option<u32>,
    pub offer: Offer,
}

impl Chats {
    pub(crate) async fn setup(&self, chat: u32, model: &str) -> Result<Setup> {
        let (info, settings) =
            (self.0.pool.model(model).await?, self.0.pool.settings_in_force(model).await?);
        let limits = [settings.max_context_window, info.inherited.max_context_window];
        let (sees, context_window) = (info.kind == Kind::Vlm, limits.into_iter().flatten().min());
        let chat = self.stored(move |history| history.chat(chat, 0)).await?;
        let offer = match chat.options.uses_tools {
            Some(false) => Offer::default(),
            _ => self.0.servers.offer().await,
        };
        Ok(Setup { chat, model: model.into(), sees, context_window, offer })
    }

    /// How many tokens of `model`'s context the chat takes.
    pub async fn context_tokens(&self, chat: u32, model: &str) -> Result<usize> {
        let setup = self.setup(chat, model).await?;
        let exchanges = self.stored(move |history| history.context(chat, None)).await?;
        self.count(&setup, &exchanges).await
    }

    /// It unloads no model to count, and leaves out images that the model cannot see.
    pub(crate) async fn count(&self, setup: &Setup, exchanges: &[Exchange]) -> Result<usize> {
        let mut request = self.request(setup, exchanges, setup.sees).await?;
        if request.conversation.messages.is_empty() {
            return Ok(0);
        }
        request.ticket = Ticket::default().sparing();
        self.0.pool.count_tokens(request).await
    }

    /// `exchanges` start where the model's context does.
    pub(crate) async fn request(
        &self,
        setup: &Setup,
        exchanges: &[Exchange],
        with_images: bool,
    ) -> Result<ChatRequest> {
        let system = Some(&setup.chat.system_prompt).filter(|text| !text.is_empty());
        let mut messages = Vec::from_iter(system.map(|text| Message::text(Role::System, text)));
        if let Some(recap) =
            exchanges.first().and_then(|own| own.recap.as_ref()).filter(|own| !own.is_empty())
        {
            messages.push(Message::text(
                Role::User,
                format!("A summary of our conversation so far:\n{recap}"),
            ));
        }
        let mut has_images = false;
        for exchange in exchanges.iter().filter(|own| !own.was_refused()) {
            let images =
                if with_images && !exchange.withholds_images { &exchange.images[..] } else { &[] };
            has_images |= !images.is_empty();
            let mut parts = Vec::new();
            for &id in &exchange.files {
                let (mut file, outline) = self.file(id).await?;
                file.options.is_text_only |= !with_images || exchange.withholds_images;
                has_images |= outline.has_pictures && !file.options.is_text_only;
                parts.push(Part::File(Box::new(file)));
            }
            parts.extend(self.parts(images, &exchange.text).await?);
            match messages.last_mut() {
                // Its reply was stopped before the first word.
                Some(last) if last.role == Role::User => {
                    last.parts.extend([Part::Text("\n\n".into())].into_iter().chain(parts))
                }
                _ => messages.push(Message::new(Role::User, parts)),
            }
            for step in exchange
                .reply
                .steps
                .iter()
                .filter(|own| !own.text.is_empty() || !own.calls.is_empty())
            {
                self.add_step(step, &mut messages).await?;
            }
        }
        let mut conversation = Conversation::new(messages);
        // Beside tools, the pool would give an LLM placeholders. Here the user is asked what to do.
        if setup.sees || !has_images {
            conversation.tools = setup.offer.tools.iter().map(tool).collect();
        }
        let options = sampling(&setup.chat.options);
        Ok(ChatRequest {
            model: setup.model.clone(),
            conversation,
            options,
            omits_cut_call: true,
            ..ChatRequest::default()
        })
    }

    async fn add_step(&self, step: &Step, messages: &mut Vec<Message>) -> Result<()> {
        let (mut reply, place) = (Message::text(Role::Assistant, &step.text), messages.len());
        let id = |index: usize| format!("call_{place}_{index}");
        if !step.calls.is_empty() {
            let call = |(index, call): (usize, &Call)| {
                let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or(json!({}));
                json!({"id": id(index), "type": "function", "function": {"name": call.name, "arguments": arguments}})
            };
            reply
                .fields
                .insert("tool_calls".into(), step.calls.iter().enumerate().map(call).collect());
            reply.fields.insert("reasoning_content".into(), step.reasoning.clone().into());
        }
        messages.push(reply);
        for (index, call) in step.calls.iter().enumerate() {
            let mut result =
                Message::new(Role::Tool, self.parts(&call.images, &outcome(call)).await?);
            result.fields.extend([
                ("tool_call_id".into(), id(index).into()),
                ("name".into(), call.name.clone().into()),
            ]);
            messages.push(result);
        }
        Ok(())
    }

    async fn parts(&self, images: &[u32], text: &str) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        for &id in images {
            parts.push(Part::Image(self.image(id).await?));
        }
        parts.extend((!text.is_empty()).then(|| Part::Text(text.into())));
        Ok(parts)
    }
}

/// What the model is told of a call.
pub(crate) fn outcome(call: &Call) -> String {
    match call.state {
        CallState::Done => call.output.clone(),
        CallState::Failed => format!("Error: {}", call.output),
        CallState::Denied => "The user did not allow this call.".into(),
        CallState::Running => "The call was stopped before it finished.".into(),
        CallState::Pending | CallState::Waiting => "The call was not run.".into(),
    }
}

fn tool(offered: &OfferedTool) -> Tool {
    Tool {
        name: offered.name.clone(),
        description: offered.description.clone(),
        parameters: offered.parameters.clone(),
        ..Tool::default()
    }
}
