//! Hands a borrower's connection to the pool. The key is proved inside the encrypted handshake that
//! follows, so the request carries none.

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use perch_pool::{Code, SHARE_PROTOCOL};

use crate::Shared;
use crate::error::ApiError;

pub(crate) async fn upgrade(State(shared): State<Shared>, request: Request) -> Response {
    let mut keys = shared.lending_key.subscribe();
    let key = keys.borrow_and_update().clone();
    let is_same = request.headers().get(UPGRADE).is_some_and(|theirs| theirs == SHARE_PROTOCOL);
    let (Some(key), true) = (key, is_same) else {
        let refusal = Code::Forbidden.because(format!(
            "Only a peer that runs {SHARE_PROTOCOL} may use this route, and only while Perch lends its memory."
        ));
        return ([(UPGRADE, SHARE_PROTOCOL)], ApiError::from(refusal)).into_response();
    };
    tokio::spawn(async move {
        let Ok(connection) = hyper::upgrade::on(request).await else { return };
        tokio::select! {
            () = shared.pool.lend(TokioIo::new(connection), &key) => {}
            _ = keys.changed() => {}
        }
    });
    (StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, SHARE_PROTOCOL)])
        .into_response()
}
