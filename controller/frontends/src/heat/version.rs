//! The versions of the template language that brought a function or a key.

/// The date of a version, as a number.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Version(pub u32);

pub const JUNO: Version = Version(2014_1016);
pub const KILO: Version = Version(2015_0430);
pub const LIBERTY: Version = Version(2015_1015);
pub const MITAKA: Version = Version(2016_0408);
pub const NEWTON: Version = Version(2016_1014);
pub const OCATA: Version = Version(2017_0224);
pub const PIKE: Version = Version(2017_0901);
pub const QUEENS: Version = Version(2018_0302);
pub const WALLABY: Version = Version(2021_0416);
