//! The one place that decides which devices a program sees.

use std::sync::{Arc, LazyLock};

use adverb_families::Nics;
use adverb_families::model::Modelled;
use adverb_insight::Settings;
use adverb_linux::Host;
use adverb_nic::{Config, Direct, tally};
use adverb_sys::tally::Count;
use adverb_verbs::Result;
use adverb_verbs::provider::Device;

use crate::report;

/// The devices that the environment asks for. The one at index `N` has the node `uverbsN`.
pub fn all() -> Result<&'static [Arc<dyn Device>]> {
    static DEVICES: LazyLock<Result<Vec<Arc<dyn Device>>>> = LazyLock::new(|| {
        report::install_logger();
        choose()
    });
    DEVICES.as_deref().map_err(Clone::clone)
}

/// The same, for a program that asks for them.
pub fn list() -> Result<&'static [Arc<dyn Device>]> {
    count_listing();
    all()
}

/// Tells `adverb test` that the program has got this far.
pub fn count_listing() {
    if let Ok(config) = Config::from_env() {
        tally::arrive(&config.fabric, Count::Listings);
    }
}

/// Whether those devices are adverb's, and not the kernel's.
pub fn are_simulated() -> bool {
    Nics::from_env().is_ok_and(|nics| !nics.is_host())
}

/// Whether those devices gain by memory that their peers can map. Under `--strict` they do not:
/// freed blocks keep their pages, which would hide traffic to them.
pub fn map_peers() -> bool {
    are_simulated()
        && Direct::from_env().is_ok_and(|direct| direct != Direct::Off)
        && Settings::from_env().is_ok_and(|settings| !settings.strict)
}

fn choose() -> Result<Vec<Arc<dyn Device>>> {
    let settings = Settings::from_env()?;
    let devices = Nics::from_env()?.devices(&settings.configure(Config::from_env()?))?;
    Ok(devices.into_iter().map(|device| settings.wrap(device)).collect())
}

/// The same devices, as Linux would show them apart from verbs. There are none under `--nic host`.
pub fn host() -> Result<Option<&'static Host>> {
    static HOST: LazyLock<Result<Option<Host>>> = LazyLock::new(|| {
        Host::new(&Nics::from_env()?, Settings::from_env()?.configure(Config::from_env()?))
    });
    HOST.as_ref().map(Option::as_ref).map_err(Clone::clone)
}

/// A device, if it is a model.
pub type Model = Option<Arc<dyn Modelled>>;

/// The same devices, for a stock driver. No layer can lie above that.
pub fn models() -> Result<&'static [Model]> {
    static MODELS: LazyLock<Result<Vec<Model>>> = LazyLock::new(|| {
        report::install_logger();
        let settings = Settings::from_env()?;
        let configs = Nics::from_env()?.configs(&settings.configure(Config::from_env()?));
        let models = configs.into_iter().map(|(nic, config)| nic.model(&config));
        Ok(models.map(|model| Some(model?.over(&|nic| settings.wrap(nic)))).collect())
    });
    MODELS.as_deref().map_err(Clone::clone)
}
