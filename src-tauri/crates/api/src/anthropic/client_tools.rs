//! Tools that Anthropic defines and the client runs. A request names only their type, because
//! Claude is trained on their parameters. Other models need those spelled out.

use perch_pool::{Result, Tool};
use serde_json::{Value, json};

use crate::fields::Fields;

fn typed(kind: &str, description: &str) -> Value {
    json!({"type": kind, "description": description})
}

fn text(description: &str) -> Value {
    typed("string", description)
}

fn numbers(description: &str) -> Value {
    json!({"type": "array", "items": {"type": "integer"}, "description": description})
}

fn one_of(options: &[&str], description: &str) -> Value {
    json!({"type": "string", "enum": options, "description": description})
}

fn file_parameters(commands: &[&str]) -> Value {
    json!({
        "command": one_of(commands, "What to do"),
        "path": text("The file or folder"),
        "view_range": numbers("For view: the first and last line, from 1; -1 is the end"),
        "file_text": text("For create: the whole contents"),
        "old_str": text("For str_replace: text that occurs exactly once"),
        "new_str": text("The text to put in"),
        "insert_line": typed("integer", "For insert: the line to insert after; 0 is the top"),
    })
}

fn computer_parameters(version: &str, fields: &Fields) -> Result<Value> {
    let mut actions = vec![
        "screenshot",
        "key",
        "type",
        "mouse_move",
        "cursor_position",
        "left_click",
        "right_click",
        "middle_click",
        "double_click",
        "left_click_drag",
    ];
    if version > "20241022" {
        actions.extend([
            "triple_click",
            "left_mouse_down",
            "left_mouse_up",
            "scroll",
            "hold_key",
            "wait",
        ]);
    }
    actions.extend(fields.flag("enable_zoom")?.then_some("zoom"));
    Ok(json!({
        "action": one_of(&actions, "What to do"),
        "coordinate": numbers("[x, y] in pixels from the top left"),
        "start_coordinate": numbers("For left_click_drag: where it starts"),
        "text": text("What to type, or keys such as ctrl+s"),
        "scroll_direction": one_of(&["up", "down", "left", "right"], "For scroll"),
        "scroll_amount": typed("integer", "For scroll: clicks of the wheel"),
        "duration": typed("number", "For wait and hold_key: seconds"),
        "region": numbers("For zoom: [left, top, right, bottom]"),
    }))
}

/// `kind` is a type such as `bash_20250124`. `None` for any but these.
pub(super) fn define(kind: &str, fields: &Fields) -> Result<Option<Tool>> {
    let (family, version) = kind.rsplit_once('_').unwrap_or_default();
    let (description, properties, required) = match family {
        "bash" => (
            "Runs a command in a bash shell, whose state lasts between calls.".into(),
            json!({"command": text("The command"), "restart": typed("boolean", "Restarts the shell instead")}),
            vec![],
        ),
        "text_editor" => {
            let commands = ["view", "create", "str_replace", "insert", "undo_edit"];
            let mut properties =
                file_parameters(&commands[..if version < "20250429" { 5 } else { 4 }]);
            if version >= "20250728" {
                properties["insert_text"] = text("For insert: the text");
            }
            ("Views, creates and edits files.".into(), properties, vec!["command", "path"])
        }
        "memory" => {
            let mut properties =
                file_parameters(&["view", "create", "str_replace", "insert", "delete", "rename"]);
            properties["insert_text"] = text("For insert: the text");
            properties["old_path"] = text("For rename: the path now");
            properties["new_path"] = text("For rename: the new path");
            let description = "Keeps notes between conversations, in files under /memories. View that folder before you start.";
            (description.into(), properties, vec!["command"])
        }
        "computer" => {
            let [width, height] =
                ["display_width_px", "display_height_px"].map(|side| fields.require::<u32>(side));
            let description = format!(
                "Uses the mouse and keyboard of a screen of {} by {} pixels, and takes screenshots of it.",
                width?, height?
            );
            (description, computer_parameters(version, fields)?, vec!["action"])
        }
        _ => return Ok(None),
    };
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    Ok(Some(Tool { name: fields.require("name")?, description, parameters, ..Tool::default() }))
}
