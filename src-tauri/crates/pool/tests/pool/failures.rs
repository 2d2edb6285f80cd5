use super::*;

const STAGES: [Stage; 6] =
    [Stage::Load, Stage::Restore, Stage::Encode, Stage::Prefill, Stage::Decode, Stage::Save];

fn fail_once(rig: &Rig, wanted: Stage, panics: bool) {
    let mut is_due = true;
    rig.set_hook(move |stage| match stage == wanted && std::mem::take(&mut is_due) {
        true if panics => panic!("injected"),
        true => Err(Error::Device("injected".into())),
        false => Ok(()),
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failure_at_any_stage_is_not_remembered_and_leaves_the_next_request_correct() {
    let rig = Rig::new().await;
    for model in ["idefics3", "qwen3_5", "gemma4"] {
        let expected = rig.cold_answer(request(&rig, model)).await;
        for (stage, panics) in STAGES.into_iter().flat_map(|stage| [(stage, false), (stage, true)])
        {
            match stage {
                Stage::Load => rig.pool.unload(model).await.unwrap(),
                Stage::Restore => {}
                _ => rig.pool.clear_caches().await.unwrap(),
            }
            fail_once(&rig, stage, panics);
            match rig.answer(request(&rig, model)).await {
                Ok((tokens, _)) if stage == Stage::Save => assert_same(&tokens, &expected),
                outcome => {
                    assert_eq!(outcome.unwrap_err().code, Code::DeviceError, "{model} at {stage:?}")
                }
            }
            let shown = rig.pool.model(model).await.unwrap();
            assert_eq!((shown.reason, shown.kind), (None, Kind::Vlm));
            assert_same(&rig.answer(request(&rig, model)).await.unwrap().0, &expected);
        }
    }
    rig.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failure_in_speculative_decoding_leaves_the_next_request_correct() {
    let rig = Rig::new().await;
    let expected = rig.cold_answer(request(&rig, "qwen3_5")).await;
    let drafter = serde_json::Map::from_iter([("draft_model".into(), "qwen3_5_moe".into())]);
    rig.pool.patch_model_settings("qwen3_5", drafter).await.unwrap();
    fail_once(&rig, Stage::Draft, true);
    assert_eq!(rig.answer(request(&rig, "qwen3_5")).await.unwrap_err().code, Code::DeviceError);
    assert_same(&rig.answer(request(&rig, "qwen3_5")).await.unwrap().0, &expected);
    rig.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failure_reaches_only_the_requests_of_its_step() {
    let rig = Rig::new().await;
    let mut bystander = endless(&rig, "idefics3");
    bystander.conversation = Conversation::new(vec![Message::text(Role::User, "Go on")]);
    bystander.options.max_tokens = Some(400);
    let bystander = rig.pool.chat(bystander).await.unwrap();
    fail_once(&rig, Stage::Encode, true);
    assert_eq!(rig.answer(request(&rig, "idefics3")).await.unwrap_err().code, Code::DeviceError);
    assert_eq!(bystander.whole().await.unwrap().2.completion_tokens, 400);
    rig.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_panic_outside_any_step_fails_its_requests_and_the_engine_restarts() {
    let rig = Rig::new().await;
    let expected = rig.cold_answer(request(&rig, "llama")).await;
    rig.pool.load("qwen3").await.unwrap();
    fail_once(&rig, Stage::Schedule, true);
    assert_eq!(rig.answer(request(&rig, "llama")).await.unwrap_err().code, Code::DeviceError);
    assert!(!rig.pool.is_healthy());

    assert_same(&rig.answer(request(&rig, "llama")).await.unwrap().0, &expected);
    assert!(rig.pool.is_healthy() && rig.pool.notifier().notices()[0].text.contains("restarted"));
    let is_back = |model: &ModelInfo| model.id == "qwen3" && model.state == ModelState::Loaded;
    rig.until(|pool| pool.models().iter().any(is_back)).await;
    rig.answer(request(&rig, "qwen3")).await.unwrap();
    rig.finish().await;
}
