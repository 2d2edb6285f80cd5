//! Which model an agent gets when the user names none.

/// An LLM or VLM that can be loaded.
#[derive(Debug, Clone)]
pub struct Candidate {
    pub id: String,
    pub is_default: bool,
    pub is_loaded: bool,
}

/// The default model, else the only loaded one, else the only one. A guess among several could
/// load tens of gigabytes that nobody asked for.
pub fn choose(candidates: &[Candidate]) -> Result<&str, String> {
    let rules: [fn(&Candidate) -> bool; 3] =
        [|model| model.is_default, |model| model.is_loaded, |_| true];
    for rule in rules {
        if let [only] = candidates.iter().filter(|model| rule(model)).collect::<Vec<_>>()[..] {
            return Ok(&only.id);
        }
    }
    if candidates.is_empty() {
        return Err("there is no model that can chat; get one with `perch pull`".into());
    }
    let list: String = candidates.iter().map(|model| format!("\n  {}", model.id)).collect();
    Err(format!("no model is the default, so name one of these with --model:{list}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_choice_is_never_a_guess(
            loaded in prop::collection::vec(any::<bool>(), 0..5),
            default in 0..10usize,
        ) {
            let candidate = |(index, &is_loaded)| {
                Candidate { id: format!("m{index}"), is_default: index == default, is_loaded }
            };
            let models: Vec<_> = loaded.iter().enumerate().map(candidate).collect();
            let in_memory: Vec<_> = models.iter().filter(|model| model.is_loaded).collect();
            match (choose(&models), models.get(default), &in_memory[..], &models[..]) {
                (chosen, Some(model), ..) | (chosen, _, &[model], _) | (chosen, _, _, [model]) => {
                    prop_assert_eq!(chosen, Ok(model.id.as_str()));
                }
                (chosen, ..) => {
                    let message = chosen.unwrap_err();
                    prop_assert!(models.iter().all(|model| message.contains(&model.id)));
                }
            }
        }
    }
}
