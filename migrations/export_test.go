package migrations

const LockLimit = lockLimit

var (
	LockSQL    = lockSQL
	VersionSQL = versionSQL
)
