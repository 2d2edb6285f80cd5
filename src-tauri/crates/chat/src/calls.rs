//! Runs a step's tool calls, each with the user's approval.

use perch_history::{Call, CallState};
use perch_mcp::Output;
use perch_pool::{Code, ImageFile, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::prompt::Setup;
use crate::run::Writer;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, specta::Type)]
#[serde(rename_all = "lowercase")]
pub enum Approval {
    Deny,
    Once,
    Always,
}

impl Writer {
    /// `None` if the user stops the reply. A tool that fails is an answer to the model, not an error.
    pub(crate) async fn run_calls(&mut self, setup: &Setup) -> Result<Option<()>> {
        for index in 0..self.step().calls.len() {
            let mut call = self.step().calls[index].clone();
            // One that was stopped as it ran may have had its effect, so it is not run again.
            if !matches!(call.state, CallState::Pending | CallState::Waiting) {
                continue;
            }
            let offered = setup.offer.tools.iter().find(|tool| tool.name == call.name);
            call.origin = offered.map(|tool| (tool.server.clone(), tool.tool.clone()));
            if self.run_call(index, &mut call).await?.is_none() {
                return Ok(None);
            }
            self.update(index, &call).await?;
        }
        Ok(Some(()))
    }

    async fn run_call(&mut self, index: usize, call: &mut Call) -> Result<Option<()>> {
        let servers = self.chats.0.servers.clone();
        let (Some((server, tool)), Ok(arguments)) =
            (call.origin.clone(), serde_json::from_str(&call.arguments))
        else {
            (call.state, call.output) =
                (CallState::Failed, format!("There is no tool named {}.", call.name));
            return Ok(Some(()));
        };
        // What the user approves is what is sent, also if the model wrote a key twice.
        call.arguments = format!("{:#}", Value::Object(Map::clone(&arguments)));
        if !servers.is_allowed(&server, &tool) {
            let steps = &self.live.reply.steps;
            let earlier: usize = steps[..steps.len() - 1].iter().map(|step| step.calls.len()).sum();
            let approval =
                self.chats.await_approval(self.chat, (self.live.reply.id, earlier + index));
            call.state = CallState::Waiting;
            self.update(index, call).await?;
            match self.unless_stopped(approval).await {
                None | Some(Err(_)) => return Ok(None),
                Some(Ok(Approval::Deny)) => {
                    call.state = CallState::Denied;
                    return Ok(Some(()));
                }
                Some(Ok(Approval::Once)) => {}
                Some(Ok(Approval::Always)) => servers
                    .allow(&server, &tool)
                    .await
                    .map_err(|error| Code::StorageError.because(error.0))?,
            }
        }
        call.state = CallState::Running;
        self.update(index, call).await?;
        match self.unless_stopped(servers.call(&server, &tool, arguments)).await {
            None => return Ok(None),
            Some(Err(error)) => (call.state, call.output) = (CallState::Failed, error.0),
            Some(Ok(output)) => self.keep(call, output).await,
        }
        Ok(Some(()))
    }

    async fn keep(&self, call: &mut Call, Output { text, images, is_error }: Output) {
        (call.state, call.output) =
            (if is_error { CallState::Failed } else { CallState::Done }, text);
        for (number, bytes) in (1..).zip(images) {
            let name = format!("Image {number} from {}", call.name);
            match self.chats.attach(self.chat, name, move || Ok(ImageFile::new(bytes)?)).await {
                Ok(attachment) => call.images.push(attachment.id),
                Err(failure) => call.output += &format!("\n[Left out. {failure}]"),
            }
        }
    }

    async fn update(&mut self, index: usize, call: &Call) -> Result<()> {
        self.step().calls[index] = call.clone();
        self.store().await?;
        self.show();
        // The list of chats marks those that wait for approval.
        self.chats.changed(self.chat);
        Ok(())
    }
}
