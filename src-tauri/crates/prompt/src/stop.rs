//! Ends a stream at a stop string, holding back whatever might be the start of one.

#[derive(Debug, Default)]
pub struct StopStrings {
    stops: Vec<String>,
    held: String,
    /// The one that ended the stream.
    pub matched: Option<String>,
}

impl StopStrings {
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, ..Self::default() }
    }

    /// The text that is now safe to show.
    pub fn push(&mut self, text: &str) -> String {
        if self.stopped() {
            return String::new();
        }
        self.held.push_str(text);
        let first_match =
            self.stops.iter().filter_map(|stop| Some((self.held.find(stop.as_str())?, stop))).min();
        if let Some((start, stop)) = first_match {
            self.matched = Some(stop.clone());
            self.held.truncate(start);
            return self.flush();
        }
        let may_open =
            |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let safe = self.held.char_indices().map(|(start, _)| start).find(may_open);
        self.held.drain(..safe.unwrap_or(self.held.len())).collect()
    }

    pub fn stopped(&self) -> bool {
        self.matched.is_some()
    }

    /// What was held back, once no more text will come.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn one_stop_may_be_the_start_of_another() {
        let mut stops = StopStrings::new(vec!["END OF".into(), "END".into()]);
        let shown = ["the E", "N", "D OF it"].map(|piece| stops.push(piece));
        assert_eq!(shown, ["the ", "", ""]);
        assert!(stops.stopped());
    }

    proptest! {
        #[test]
        fn nothing_of_a_stop_leaks_and_nothing_else_is_lost(
            pieces in prop::collection::vec("[abé]{0,3}", 0..10),
            strings in prop::collection::vec("[abé]{1,4}", 0..3),
        ) {
            let mut stops = StopStrings::new(strings.clone());
            let shown = pieces.iter().map(|piece| stops.push(piece)).collect::<String>() + &stops.flush();
            let whole = pieces.concat();
            let rest = whole.strip_prefix(&shown).unwrap();
            prop_assert!(strings.iter().all(|stop| !shown.contains(stop)));
            if stops.stopped() {
                prop_assert!(strings.iter().any(|stop| rest.starts_with(stop)));
            } else {
                prop_assert_eq!(rest, "");
            }
        }
    }
}
