use super::*;

async fn squeeze(rig: &Rig, limit_bytes: Option<u64>) {
    let memory = MemorySettings { limit_bytes, tier: None };
    rig.pool
        .set_resource_settings(ResourceSettings { memory, ..ResourceSettings::default() })
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_watcher_gives_way_in_order_and_recovers() {
    let rig = Rig::new().await;
    let expected = rig.answer(request(&rig, "qwen3")).await.unwrap().0;
    // Slow steps keep the reply going until the watcher gets to it.
    rig.set_hook(|_| {
        std::thread::sleep(Duration::from_millis(10));
        Ok(())
    });
    let mut running = rig.pool.chat(endless(&rig, "llama")).await.unwrap();
    while !matches!(running.next().await.unwrap(), ChatEvent::Output { .. }) {}
    let ballast = std::hint::black_box(vec![1u8; 160 << 20]);
    squeeze(&rig, Some(128 << 20)).await;

    let failure = running.whole().await.unwrap_err();
    assert!(
        failure.code == Code::InsufficientMemory && failure.message.contains("the memory limit"),
        "{failure}"
    );
    let decisions: Vec<String> =
        rig.pool.notifier().decisions().into_iter().rev().map(|decision| decision.text).collect();
    let places =
        ["Shrank the caches", "Unloaded qwen3", "Paused", "Stopped the newest"].map(|step| {
            decisions
                .iter()
                .position(|text| text.starts_with(step))
                .unwrap_or_else(|| panic!("{decisions:?}"))
        });
    assert!(places.is_sorted(), "{decisions:?}");
    assert!(rig.pool.status().is_admission_paused);

    let refusal = rig.answer(request(&rig, "qwen3")).await.unwrap_err();
    assert!(refusal.message.contains("under the memory limit"), "{refusal}");

    drop(ballast);
    squeeze(&rig, None).await;
    assert_same(&rig.answer(request(&rig, "qwen3")).await.unwrap().0, &expected);
    rig.until(|pool| !pool.status().is_admission_paused).await;
    rig.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pinned_model_over_a_lowered_limit_is_named() {
    let rig = Rig::new().await;
    let pin = serde_json::Map::from_iter([("is_pinned".into(), true.into())]);
    rig.pool.patch_model_settings("llama", pin).await.unwrap();
    rig.pool.load("llama").await.unwrap();
    assert_eq!(rig.pool.pin_warning(), None);
    let ballast = std::hint::black_box(vec![1u8; 160 << 20]);
    squeeze(&rig, Some(128 << 20)).await;

    let warning = rig.pool.pin_warning().unwrap();
    assert!(warning.contains("Unpin llama"), "{warning}");
    for model in ["llama", "qwen3"] {
        let refusal = rig.answer(request(&rig, model)).await.unwrap_err();
        assert!(refusal.message.ends_with(&warning), "{refusal}");
    }
    assert_eq!(rig.pool.model("llama").await.unwrap().state, ModelState::Loaded);
    drop(ballast);
    rig.finish().await;
}
