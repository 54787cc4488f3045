# frozen_string_literal: true

# Usage: ruby postgres.rb
# Runs PostgreSQL on loopback until the input ends. Prints its URL.
require "pg"
require_relative "../test/libraries/servers"

$stdout.sync = true
puts PostgresServer.instance.url
$stdin.read
