//! OpenAI's `/v1/chat/completions`.

mod request;
mod response;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use perch_pool::Pool;

pub(crate) use request::read as read_request;

use self::response::Writer;
use crate::body::Body;
use crate::error::ApiResult;
use crate::fields::Fields;

pub(crate) async fn create(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    let (request, style) = body.translate(|fields| request::read(&Fields::new(fields))).await?;
    let reply = pool.chat(request).await?;
    let writer = Writer::new(reply.model.clone(), style);
    if style.streams {
        return Ok(writer.stream(reply));
    }
    let (text, logprobs, summary) = reply.whole().await?;
    Ok(Json(writer.whole(&text, &logprobs, &summary)).into_response())
}
