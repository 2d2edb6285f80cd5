//! The requests of a benchmark load nothing.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_sparing_request_runs_on_a_loaded_model_and_does_not_bring_one_back() {
    let rig = Rig::new().await;
    let sparing = || ChatRequest { ticket: Ticket::default().sparing(), ..request(&rig, "llama") };
    rig.pool.load_beside_others("llama").await.unwrap();
    assert_eq!(rig.answer(sparing()).await.unwrap().1.completion_tokens, 6);
    rig.pool.unload("llama").await.unwrap();
    assert!(rig.answer(sparing()).await.unwrap_err().message.contains("was unloaded"));
    assert_eq!(rig.pool.model("llama").await.unwrap().state, ModelState::Unloaded);
    rig.finish().await;
}
