//! `/v1/trials`: benchmarks and the doctor, as a stream. Hanging up cancels one.

use std::convert::Infallible;

use axum::extract::State;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use perch_benchmarks::Benchmark;
use perch_pool::Pool;
use serde_json::json;

use crate::body::Body;
use crate::error::{ApiError, ApiResult, invalid};

pub(crate) async fn run(State(pool): State<Pool>, body: Body) -> ApiResult<Response> {
    let ((model, benchmark), _): ((String, Benchmark), _) = body
        .translate(|body, _| {
            let benchmark = serde_json::from_value(body.map.clone().into());
            let benchmark = benchmark.map_err(|error| {
                invalid(format!("The benchmark request is not valid: {:.200}.", error.to_string()))
            })?;
            Ok((body.require("model")?, benchmark))
        })
        .await?;
    pool.model(&model).await?;
    let (sender, mut events) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        let report = |progress| drop(sender.send(json!({"progress": progress})));
        tokio::select! {
            outcome = perch_benchmarks::run(&pool, &model, benchmark, &report) => drop(sender.send(match outcome {
                Ok(outcome) => json!({"outcome": outcome}),
                Err(failure) => ApiError(failure).envelope(),
            })),
            () = sender.closed() => {}
        }
    });
    let data =
        stream::poll_fn(move |context| events.poll_recv(context)).map(|event| event.to_string());
    let events =
        data.chain(stream::iter(["[DONE]".to_owned()])).map(|data| Event::default().data(data));
    Ok(Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new()).into_response())
}
