#!/usr/bin/env bash
# Makes docs/console.png from a real run: four of the examples work for an hour, and
# Chromium then photographs the console. CONTRIBUTING.md has the commands.
#
#   screenshot.sh DIRECTORY [MINUTES]
#
# DIRECTORY holds the programs semel, orders, booking, refunds and accounts, and gets their logs.
set -euo pipefail
bin=$(cd "$1" && pwd)
minutes=${2:-60}
picture=$(cd "$(dirname "$0")/../../docs" && pwd)/console.png

started=()
# start LOG PROGRAM [ARGUMENT...]
start() {
	"$bin/$2" "${@:3}" >"$bin/$1.log" 2>&1 &
	started=("$!" "${started[@]}")
}
# Newest first, so that the workers drain while their servers are still there.
stop() {
	for pid in "${started[@]}"; do
		kill "$pid" && wait "$pid" || true
	done
}
trap stop EXIT

# await_line LOG PATTERN prints what matches, once the log has it.
await_line() {
	for _ in $(seq 120); do
		grep -soE "$2" "$bin/$1.log" && return
		sleep 1
	done
	echo "$bin/$1.log never showed $2" >&2
	return 1
}

# task SUBJECT KEY PAYLOAD prints a line for semel submit. One in 15 is sent twice.
task() {
	local line="{\"subject\":\"tasks.$1\",\"key\":\"$2\",\"payload\":$3}"
	echo "$line"
	((RANDOM % 15)) || echo "$line"
}

# tasks ROUND prints ten seconds of traffic. Now and then an order has no quantity, a key
# is reused, a trip is booked again under a new key, or a refund needs an approval.
tasks() {
	local n=$1 i
	for ((i = RANDOM % 12 + 6; i > 0; i--)); do
		task orders.place "order-$n-$i" "{\"order_id\":\"$n-$i\",\"sku\":\"a\",\"quantity\":$((RANDOM % 600)),\"cents\":100}"
	done
	((n % 130)) || task orders.place "order-$n-1" '{"order_id":"another","sku":"b","quantity":1,"cents":100}'
	task trips.book "trip-$n" "{\"trip_id\":\"$n\",\"customer\":\"c$n\",\"cents\":4200}"
	((n % 110)) || task trips.book "trip-$n-again" "{\"trip_id\":\"$n\",\"customer\":\"c$n\",\"cents\":4200}"
	task accounts.post "posting-$n" "{\"account\":\"a$((n % 5))\",\"n\":$n,\"cents\":100}"
	((n % 3)) || task refunds.request "refund-$n" "{\"refund_id\":\"$n\",\"customer\":\"c$n\",\"cents\":$((n % 45 ? 900 : 90000))}"
}

start dev semel dev --postgres-port 0 --nats-port 0
DATABASE_URL=$(await_line dev "postgres://[^' ]+")
NATS_URL=$(await_line dev "nats://[^' ]+")
export DATABASE_URL NATS_URL
unset PROVIDER_URL SEMEL_SCHEMA SEMEL_UI_TOKEN
for example in orders booking refunds accounts; do
	start "$example" "$example"
done

for ((round = 1; SECONDS < minutes * 60; round++)); do
	tasks "$round" | "$bin/semel" submit --file - >/dev/null
	sleep 10
done

start ui semel ui --listen 127.0.0.1:0
console=$(await_line ui 'http://[^ ]+')
# The sandbox does not start as root, or in most containers.
chromium --headless --no-sandbox --hide-scrollbars --window-size=1360,756 --screenshot="$picture" "$console"
