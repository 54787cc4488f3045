# frozen_string_literal: true

# Usage: ENGINE=name ruby --yjit http.rb [tls]
# Answers every request with "hello". Prints its port.
require_relative "server"
require_relative "tls" if ARGV == ["tls"]

Engine.run { Server.run(ARGV == ["tls"] ? TLS.server_context : nil) { "hello" } }
