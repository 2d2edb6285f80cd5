//! Talks to a Perch over its HTTP API, so that there is one ledger however many terminals chat.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use perch_pool::{Home, Instance};
use reqwest::multipart::Form;
use reqwest::{Method, RequestBuilder, Response, Url};
use serde_json::Value;

pub struct Client {
    http: reqwest::Client,
    base: Url,
    api_key: Option<String>,
}

impl Client {
    pub fn new(url: &str, api_key: Option<String>) -> Result<Self> {
        Ok(Self {
            http: reqwest::Client::builder().no_proxy().build()?,
            base: url.parse()?,
            api_key,
        })
    }

    pub fn of_running(home: &Home) -> Result<Option<Self>> {
        Instance::find(home).map(|instance| Self::new(&instance.url, instance.api_key)).transpose()
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.extend(path);
        }
        self.api_key.iter().fold(self.http.request(method, url), RequestBuilder::bearer_auth)
    }

    pub async fn get(&self, path: &[&str]) -> Result<Value> {
        Ok(send(self.request(Method::GET, path)).await?.json().await?)
    }

    pub async fn post(&self, path: &[&str]) -> Result<Value> {
        Ok(send(self.request(Method::POST, path)).await?.json().await?)
    }

    pub async fn patch(&self, path: &[&str], body: &Value) -> Result<Value> {
        Ok(send(self.request(Method::PATCH, path).json(body)).await?.json().await?)
    }

    pub async fn delete(&self, path: &[&str]) -> Result<Value> {
        Ok(send(self.request(Method::DELETE, path)).await?.json().await?)
    }

    /// The entries of `/v1/models`.
    pub async fn models(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(&["v1", "models"]).await?["data"].take())?)
    }

    /// The entry of the model or profile that has this whole name.
    pub async fn model(&self, name: &str) -> Result<Value> {
        let entry = self.get(&["v1", "models", name]).await?;
        // A name such as `..` leads to another route.
        ensure!(entry["id"].is_string(), "There is no model named {name:?}.");
        Ok(entry)
    }

    /// Gives the file's id.
    pub async fn upload(&self, file: &Path) -> Result<Value> {
        let form = Form::new().file("file", file).await?;
        let answer = send(self.request(Method::POST, &["v1", "files"]).multipart(form)).await?;
        Ok(answer.json::<Value>().await?["id"].take())
    }

    /// Calls `on_chunk` with each event of the stream that answers a POST.
    pub async fn stream(
        &self,
        path: &[&str],
        body: &Value,
        on_chunk: impl FnMut(&Value) -> Result<()>,
    ) -> Result<()> {
        read_events(self.request(Method::POST, path).json(body), on_chunk).await
    }

    /// The same, for a form.
    pub async fn stream_form(
        &self,
        path: &[&str],
        form: Form,
        on_chunk: impl FnMut(&Value) -> Result<()>,
    ) -> Result<()> {
        read_events(self.request(Method::POST, path).multipart(form), on_chunk).await
    }
}

async fn read_events(
    request: RequestBuilder,
    mut on_chunk: impl FnMut(&Value) -> Result<()>,
) -> Result<()> {
    let mut response = send(request).await?;
    let mut unread = Vec::new();
    while let Some(bytes) = response.chunk().await.context("Perch stopped answering")? {
        unread.extend(bytes);
        while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
            let line: Vec<u8> = unread.drain(..=end).collect();
            match line.trim_ascii().strip_prefix(b"data: ") {
                Some(b"[DONE]") => return Ok(()),
                Some(data) => on_chunk(&without_error(serde_json::from_slice(data)?)?)?,
                None => {}
            }
        }
    }
    bail!("Perch stopped before the reply was complete")
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await.context("Perch does not answer")?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    without_error(response.json().await.unwrap_or_default())?;
    bail!("Perch answered {status}")
}

fn without_error(body: Value) -> Result<Value> {
    match body["error"]["message"].as_str() {
        Some(message) => {
            // The API names its own fields, and here they are flags.
            let message = message
                .replace("with `text_only`", "with --text-only")
                .replace("fewer `pages`", "fewer --pages");
            Err(anyhow!(crate::printable(&message)))
        }
        None => Ok(body),
    }
}
