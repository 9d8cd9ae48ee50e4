package migrations

const Bootstrap = bootstrap

var VersionSQL = versionSQL
