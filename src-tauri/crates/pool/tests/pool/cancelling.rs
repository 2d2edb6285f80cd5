use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_prefill_stops_within_a_step_and_its_retry_resumes() {
    let rig = Rig::new().await;
    for model in rig.pool.models() {
        let expected = rig.cold_answer(request(&rig, &model.id)).await;
        let (is_held, release) = rig.hold_at(Stage::Prefill, 3);
        let reply = rig.pool.chat(request(&rig, &model.id)).await.unwrap();
        is_held.await.unwrap();
        drop(reply);
        tokio::time::sleep(Duration::from_millis(200)).await;
        drop(release);
        rig.until(|pool| pool.status().running == 0).await;

        let (tokens, summary) = rig.answer(request(&rig, &model.id)).await.unwrap();
        // Three chunks of 32, the first of which a checkpoint may have cut short.
        assert!(
            (65..=128).contains(&summary.stats.cached_tokens),
            "{}: {:?}",
            model.id,
            summary.stats
        );
        assert_same(&tokens, &expected);
    }
    rig.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_may_end_inside_an_image() {
    let rig = Rig::new().await;
    for model in ["idefics3", "qwen3_vl", "qwen3_5"] {
        let padded = |spaces: usize| {
            let mut request = request(&rig, model);
            request.conversation.messages[0].parts[0] = Part::Text("7".repeat(spaces));
            request
        };
        // One of these puts the first chunk's end among the image's positions.
        for digits in [6, 12, 18] {
            let expected = rig.cold_answer(padded(digits)).await;
            rig.set_hook(|_| Ok(()));
            let (is_held, release) = rig.hold_at(Stage::Prefill, 1);
            let reply = rig.pool.chat(padded(digits)).await.unwrap();
            is_held.await.unwrap();
            drop(reply);
            tokio::time::sleep(Duration::from_millis(100)).await;
            drop(release);
            rig.until(|pool| pool.status().running == 0).await;
            let (tokens, summary) = rig.answer(padded(digits)).await.unwrap();
            assert!(summary.stats.cached_tokens >= 32);
            assert_same(&tokens, &expected);
        }
    }
    rig.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_that_leave_while_queued_or_decoding_free_their_places() {
    let rig = Rig::new().await;
    rig.pool.load("llama").await.unwrap();
    let (is_held, release) = rig.hold_at(Stage::Decode, 2);
    let running = [
        rig.pool.chat(endless(&rig, "llama")).await.unwrap(),
        rig.pool.chat(endless(&rig, "llama")).await.unwrap(),
    ];
    is_held.await.unwrap();
    tokio::select! {
        _ = rig.pool.chat(request(&rig, "llama")) => panic!("there is no third place"),
        () = rig.until(|pool| pool.status().waiting == 1) => {}
    }
    rig.until(|pool| pool.status().waiting == 0).await;
    drop((running, release));
    rig.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn unloading_cancels_a_load() {
    let rig = Rig::new().await;
    let (is_held, release) = rig.hold_at(Stage::Load, 1);
    let pool = rig.pool.clone();
    let loading = tokio::spawn(async move { pool.load("qwen3_vl").await });
    is_held.await.unwrap();
    let shown = rig.pool.model("qwen3_vl").await.unwrap();
    assert!(
        shown.state == ModelState::Loading
            && shown.load_progress.is_some_and(|share| 0.0 < share && share < 1.0)
    );

    let cancelled = async {
        assert_eq!(loading.await.unwrap().unwrap_err().code, Code::Cancelled);
        drop(release);
    };
    tokio::join!(rig.pool.unload("qwen3_vl"), cancelled).0.unwrap();
    rig.until(|pool| pool.status().memory.reserved_bytes == 0).await;
    rig.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn streams_go_on_during_a_long_prefill_on_any_model() {
    let rig = Rig::new().await;
    for other in ["llama", "qwen3"] {
        rig.pool.load(other).await.unwrap();
        let mut stream = rig.pool.chat(endless(&rig, "llama")).await.unwrap();
        while !matches!(stream.next().await.unwrap(), ChatEvent::Output { .. }) {}
        let mut long = request(&rig, other);
        long.conversation.messages[0].parts[0] = Part::Text("7".repeat(640));
        let (mut tokens, mut prefill) = (0, std::pin::pin!(rig.answer(long)));
        loop {
            tokio::select! {
                biased;
                event = stream.next() => tokens += usize::from(event.is_ok()),
                _ = &mut prefill => break,
            }
        }
        assert!(tokens >= 640 / 32, "{tokens} tokens beside {other}");
    }
    rig.finish().await;
}
