//! The menu-bar app: a tray, one window, and the API, all over one pool.

mod attachments;
mod benchmarks;
mod bindings;
mod chat;
mod commands;
mod desktop;
mod events;
mod incoming;
mod mcp;
mod overview;
mod publisher;
mod tray;
mod window;
mod window_events;

use anyhow::{Result, bail};
use clap::Parser;
use perch_api::{ServeArgs, Server, termination};
use perch_pool::{Home, Pool, start_logging};
use tauri::async_runtime::{block_on, spawn};
use tauri::{AppHandle, Manager, RunEvent};

/// Language and vision models in the menu bar
#[derive(Parser)]
#[command(name = "perch-app", version)]
struct Cli {
    #[command(flatten)]
    server: ServeArgs,
    /// Start in the menu bar, without opening the window
    #[arg(long)]
    hidden: bool,
}

#[global_allocator]
static ALLOCATOR: perch_pool::CappedAllocator = perch_pool::CappedAllocator;

fn main() -> Result<()> {
    perch_pool::serve_reader_if_asked();
    perch_benchmarks::self_check_if_asked();
    let cli = Cli::parse();
    let has_display =
        ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
    if cfg!(target_os = "linux") && !has_display {
        bail!("there is no display; `perch serve` runs without one");
    }
    let home = Home::locate()?;
    start_logging(&home, true);

    let bindings = bindings::builder();
    let builder = tauri::Builder::default();
    // At login, the keyboard stays with the app that has it.
    #[cfg(target_os = "macos")]
    let builder = builder.activate_ignoring_other_apps(!cli.hidden);
    #[cfg_attr(not(target_os = "macos"), expect(unused_mut))]
    let mut app = builder
        // A second launch ends here, before it opens a pool.
        .plugin(tauri_plugin_single_instance::init(|app, _, _| window::show(app)))
        .manage(benchmarks::Cancel::default())
        .manage(incoming::Incoming::default())
        .invoke_handler(bindings.invoke_handler())
        .on_window_event(window_events::on_event)
        .setup(move |app| {
            bindings.mount_events(app);
            // Tauri would turn an error here into a panic.
            if let Err(error) = start(app.handle(), home, &cli) {
                tracing::error!("Perch cannot start: {error:#}");
                std::process::exit(1);
            }
            Ok(())
        })
        .build(tauri::generate_context!())?;
    // By `setup`, Tauri has applied its default, which puts an icon in the Dock.
    #[cfg(target_os = "macos")]
    app.set_activation_policy(tauri::ActivationPolicy::Accessory);
    app.run(|app, event| match event {
        RunEvent::Exit => block_on(async {
            tokio::join!(mcp::stop(app), app.state::<Pool>().inner().shut_down());
        }),
        #[cfg(target_os = "macos")]
        RunEvent::Reopen { .. } => window::show(app),
        _ => {}
    });
    Ok(())
}

fn start(app: &AppHandle, home: Home, Cli { server: args, hidden }: &Cli) -> Result<()> {
    let (terminated, pool) = block_on(async {
        anyhow::Ok((termination()?, Pool::open(home, args.pool_options()).await?))
    })?;
    let server = Server::new(&pool, args);
    if let Err(error) = block_on(server.listen()) {
        pool.notifier().post(format!("{} {error}.", commands::settings::API_IS_OFF));
    }
    spawn(desktop::notifications::relay(pool.notifier().alerts()));
    pool.resume();
    app.manage(server);
    let (servers, owner) = (mcp::start(app, &pool), app.clone());
    let on_change = move |change| events::emit(&owner, events::ChatChanged(change));
    app.manage(perch_chat::Chats::open(&pool, servers, on_change)?);
    app.manage(pool);
    window::create(app, *hidden)?;
    let owner = app.clone();
    desktop::shortcut::start(&app.state::<Pool>(), move || {
        window::show_screen(&owner, events::Screen::Chat)
    });
    let tray = tray::Tray::create(app)?;
    spawn(publisher::publish(app.clone(), tray));
    let app = app.clone();
    spawn(async move {
        terminated.await;
        app.exit(0);
    });
    Ok(())
}
