# frozen_string_literal: true

# Usage: ENGINE=name ruby --yjit programs.rb PROGRAM PORT_OR_DATABASE_URL [SECONDS]
# Prints requests or queries per second. The code is the same for every engine.
require "net/http"
require_relative "engine"

# Each program returns what a workload of workloads.rb does.
module Programs
  CLIENTS = 20
  ROUNDS = 20

  module_function

  def clients = [CLIENTS * ROUNDS, -> { Engine.sum(CLIENTS) { |client| (1..ROUNDS).count { |round| yield client, round } } }]

  def net_http(port, **)
    connections = Array.new(CLIENTS) { Net::HTTP.start("127.0.0.1", Integer(port), nil, max_retries: 0, **) }
    clients { |client| connections[client].get("/").body == "hello" }
  end

  def net_http_tls(port)
    require "openssl"
    net_http(port, use_ssl: true, verify_mode: OpenSSL::SSL::VERIFY_NONE)
  end

  # The server closes first, or the client would run out of ports.
  def net_http_connect(port)
    clients { Net::HTTP.start("127.0.0.1", Integer(port), nil) { |http| http.get("/", "Connection" => "close").body == "hello" } }
  end

  def pg_query(url)
    require "pg"
    connections = Array.new(CLIENTS)
    Engine.sum(CLIENTS) { |client| (connections[client] = PG.connect(url)) && 1 }
    clients { |client, round| connections[client].exec_params("SELECT $1::int + 1", [round]).getvalue(0, 0).to_i == round + 1 }
  end
end

Engine.measure(Float(ARGV.fetch(2, 1))) { Programs.send(ARGV.fetch(0), ARGV.fetch(1)) }
