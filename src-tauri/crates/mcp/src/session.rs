//! The MCP requests that Perch makes. Each error continues a sentence that starts with the
//! server's name.

use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{
    CallToolRequest, CallToolRequestParams, CancelledNotificationParam, ClientConfig,
    Implementation, PaginatedRequestParams, ProtocolVersion, RequestId,
};
use rmcp::service::{
    ClientInitializeError, NotificationContext, PeerRequestOptions, RunningService,
};
use rmcp::transport::Transport;
use rmcp::{ClientHandler, Peer, RoleClient, ServiceError, ServiceExt};
use serde_json::{Map, Value};
use tokio::runtime::Handle;
use tokio::sync::Notify;

use crate::limits::{self, CALL_EXTENSIONS, excerpt, message_too_large, seconds};
use crate::tools::Tools;
use crate::{Output, http, output};

/// The cause when nothing more is known. A process's exit status replaces it.
pub const CLOSED: &str = "closed its connection";

/// Declares no capabilities, so a server cannot ask for sampling, roots or user input.
pub struct Client {
    pub tools_changed: Arc<Notify>,
}

impl ClientHandler for Client {
    fn get_info(&self) -> ClientConfig {
        let mut info = ClientConfig::default();
        info.client_info = Implementation::new("Perch", env!("CARGO_PKG_VERSION"));
        info.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
        info
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.tools_changed.notify_one();
    }
}

pub type Service = RunningService<RoleClient, Client>;

pub async fn initialize(
    transport: impl Transport<RoleClient> + 'static,
) -> Result<Service, String> {
    let client = Client { tools_changed: Arc::default() };
    client.serve(transport).await.map_err(|error| match error {
        ClientInitializeError::TransportError { error, .. } => {
            describe(ServiceError::TransportSend(error))
        }
        ClientInitializeError::ConnectionClosed(_) => CLOSED.into(),
        ClientInitializeError::JsonRpcError(error) => describe(ServiceError::McpError(error)),
        other => format!("did not start as an MCP server does: {}", excerpt(other)),
    })
}

#[derive(Clone)]
pub struct Session {
    peer: Peer<RoleClient>,
    runtime: Handle,
}

impl Session {
    pub fn of(service: &Service) -> Self {
        Self { peer: service.peer().clone(), runtime: Handle::current() }
    }

    pub async fn list_tools(&self) -> Result<Tools, String> {
        let mut tools = Tools::default();
        if self.peer.peer_info().is_some_and(|info| info.capabilities.tools.is_none()) {
            return Ok(tools);
        }
        let mut request = PaginatedRequestParams::default();
        for _ in 0..limits::TOOL_PAGES {
            let page = self.peer.list_tools(Some(request.clone())).await.map_err(describe)?;
            page.tools.into_iter().try_for_each(|tool| tools.add(tool))?;
            request.cursor = page.next_cursor.filter(|cursor| !cursor.is_empty());
            if request.cursor.is_none() {
                return Ok(tools);
            }
        }
        Err(format!("listed more than {} pages of tools and was stopped", limits::TOOL_PAGES))
    }

    /// An error means that the server cannot be used any more.
    pub async fn call(
        &self,
        tool: &str,
        arguments: Map<String, Value>,
        limit: Duration,
    ) -> Result<Output, String> {
        let params = CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments);
        let options = PeerRequestOptions::with_timeout(limit)
            .reset_timeout_on_progress()
            .with_max_total_timeout(limit * CALL_EXTENSIONS);
        let request = CallToolRequest::new(params).into();
        let call = self.peer.send_cancellable_request(request, options).await.map_err(describe)?;
        let mut pending = CancelOnDrop { session: self, id: Some(call.id.clone()) };
        let answer = call.await_response().await;
        pending.id = None;
        match answer {
            // As JSON, because rmcp's type refuses a whole result over one unknown kind of content.
            Ok(result) => Ok(output::read(&serde_json::to_value(result).unwrap_or_default())),
            // Such as bad arguments, which the model can correct.
            Err(ServiceError::McpError(error)) => Ok(output::of_error(&error.message)),
            Err(ServiceError::Timeout { timeout }) => {
                Err(format!("did not finish {tool} in {} and was stopped", seconds(timeout)))
            }
            Err(error) => Err(describe(error)),
        }
    }
}

struct CancelOnDrop<'a> {
    session: &'a Session,
    id: Option<RequestId>,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        let Some(id) = self.id.take() else { return };
        let (peer, notice) =
            (self.session.peer.clone(), CancelledNotificationParam::new(Some(id), None));
        self.session.runtime.spawn(async move { peer.notify_cancelled(notice).await });
    }
}

fn describe(error: ServiceError) -> String {
    match error {
        ServiceError::TransportSend(error) => http::describe(&error).unwrap_or(CLOSED.into()),
        ServiceError::TransportClosed => CLOSED.into(),
        ServiceError::ResponseTooLarge { .. } => message_too_large(),
        ServiceError::McpError(error) => {
            format!("answered with an error: {}", excerpt(error.message))
        }
        other => format!("gave an answer that is not MCP: {}", excerpt(other)),
    }
}
