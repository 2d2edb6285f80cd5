//! Has the lenders load their stages, and relays packets for as long as the model is loaded.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::{select_all, try_join_all};
use perch_engine::{FromLender, Links, Weights};
use perch_peers::{Inbound, Link, Order, Problem, Report, dial};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::Split;
use crate::guard::Guard;
use crate::{Failure, Result, Topic};

impl Guard {
    /// Loads all the stages at once. `first_stage` loads this Mac's. Dropping the future ends the loans.
    pub async fn load_split(
        self: &Arc<Self>,
        split: &Arc<Split>,
        first_stage: impl Future<Output = Result<Weights>>,
    ) -> Result<Weights> {
        let borrower = sysinfo::System::host_name().unwrap_or_else(|_| "another Mac".into());
        let links = try_join_all(split.lenders.iter().map(async |(url, layers)| {
            let link = dial(url, &split.key).await.map_err(|problem| problem.of_peer(url))?;
            let (model, borrower) = (split.identity.clone(), borrower.clone());
            link.outbox.send(&Order::Load { model, layers: layers.clone(), borrower });
            Ok::<_, Problem>(link)
        }))
        .await?;
        let urls: Vec<_> = split.lenders.iter().map(|(url, _)| url.clone()).collect();
        let lenders =
            urls.iter().cloned().zip(links.iter().map(|link| link.outbox.clone())).collect();
        let (packets, mut inbox) = unbounded_channel();
        let relay = self.runtime.spawn(self.clone().relay(links, packets));

        let (mut first_stage, mut weights, mut waiting) =
            (std::pin::pin!(first_stage), None, urls.len());
        let weights = loop {
            match weights {
                Some(weights) if waiting == 0 => break weights,
                _ => {}
            }
            tokio::select! {
                loaded = &mut first_stage, if weights.is_none() => weights = Some(loaded?),
                loaded = next_loaded(&mut inbox, &urls) => waiting -= loaded.map(|()| 1)?,
            }
        };
        self.engine.link(&weights, Links::First { lenders, inbox });

        let (guard, split) = (self.clone(), Arc::downgrade(split));
        self.runtime.spawn(async move {
            let (Ok(Some((lender, problem))), Some(split)) = (relay.await, split.upgrade()) else {
                return;
            };
            // Its parts are outdated from now on, so it is unloaded, and planned again.
            split.is_lost.store(true, Ordering::Relaxed);
            let (url, name) = (&urls[lender], &split.identity.name);
            let text = format!("{name} has lost its layers on peer {url}. {}", problem.message);
            guard.notifier.post_about(Topic::Peer(url.clone()), text);
            guard.tick();
        });
        Ok(weights)
    }

    /// Lenders know nothing of each other, so one's activations reach the next through here. It ends
    /// with the first lender that is lost, or with `None` once nobody reads the packets.
    async fn relay(
        self: Arc<Self>,
        mut links: Vec<Link<Order, Report>>,
        packets: UnboundedSender<FromLender>,
    ) -> Option<(usize, Problem)> {
        loop {
            let (packet, lender) = tokio::select! {
                () = packets.closed() => return None,
                (packet, lender, _) = select_all(links.iter_mut().map(|link| Box::pin(link.next()))) => {
                    (packet, lender)
                }
            };
            match (packet, links.get(lender + 1)) {
                (Ok(Inbound::Activations(bytes)), Some(next)) => {
                    next.outbox.send_activations(bytes)
                }
                (Ok(Inbound::Message(Report::Refused(problem))) | Err(problem), _) => {
                    drop(packets.send((lender, Err(problem.clone()))));
                    self.engine.wake();
                    return Some((lender, problem));
                }
                (packet, _) => {
                    drop(packets.send((lender, packet)));
                    self.engine.wake();
                }
            }
        }
    }
}

/// Before a stage has any sequence, all that it can report is the end of its load.
async fn next_loaded(inbox: &mut UnboundedReceiver<FromLender>, urls: &[String]) -> Result<()> {
    let (lender, packet) = inbox.recv().await.ok_or(perch_engine::Error::Stopped)?;
    packet.map(drop).map_err(|problem| Failure::from(problem.of_peer(&urls[lender])))
}
