# frozen_string_literal: true

require "net/http"
require "socket"
require "tmpdir"
require_relative "database"
require_relative "wrk"

module Bench
  # The Rails app of the library tests, in one worker process of the server that suits an engine.
  module RailsServer
    NAMES = {
      "builtin" => "Itsi, builtin", "builtin_offload" => "Itsi, builtin_offload", "async_epoll" => "Itsi, async_epoll",
      "falcon" => "Falcon", "threads" => "Puma", "mn_threads" => "Puma, mn_threads", "light_threads" => "Puma, light_threads"
    }.freeze
    NOTE = "/note?id=1&user=reader"

    # Yields the port and the process ID, once `path` is warm. `workers` is the size of Puma's pool, which is 5 by default.
    def self.open(engine, limit, path = NOTE, workers = nil)
      port = Addrinfo.tcp("127.0.0.1", 0).bind.then { |socket| socket.local_address.ip_port.tap { socket.close } }
      settings = { "RAILS_ENV" => "production", "DATABASE_URL" => Database.url, "IO_EVENT_SELECTOR" => engine == "falcon" ? nil : "EPoll" }
      settings.update("PUMA_MIN_THREADS" => workers.to_s, "PUMA_MAX_THREADS" => workers.to_s, "DATABASE_URL" => "#{Database.url}?pool=16") if workers
      Dir.mktmpdir do |directory|
        Engines.launch(engine, command(engine, port, directory), 30 + limit, settings, directory) do |output, pid|
          log = Thread.new { IO.copy_stream(output.dup, File::NULL) }
          sleep 0.05 while log.alive? && !ready?(port)
          Wrk.run(port, path, workers || 22, 2) && yield(port, pid)
        end
      end
    end

    # Yields the port and the process ID of each that starts. All are up at once, so that their samples can be interleaved.
    def self.open_all(engines, limit, path = NOTE, workers = nil, servers = {}, &)
      engine, *rest = engines
      return yield servers unless engine

      started = self.open(engine, limit, path, workers) do |port, pid|
        servers[engine] = [port, pid]
        open_all(rest, limit, path, workers, servers, &) || true
      end
      started || open_all(rest, limit, path, workers, servers, &)
    end

    # Each of them listens on more than loopback, or starts a worker for each core, unless told otherwise.
    def self.command(engine, port, directory)
      rackup = "#{Engines::ROOT}/benchmark/rails.ru"
      case engine
      when "falcon" then [*program("falcon", "falcon"), "serve", "--bind", "http://127.0.0.1:#{port}", "--count", "1", "--no-restart", "--config", rackup]
      when "threads", "mn_threads", "light_threads"
        File.write("#{directory}/puma.rb", engine == "light_threads" ? %(require "puma/thread_pool"\nPuma::ThreadPool::Thread = Thread::Light\n) : "")
        [*program("puma", "puma"), "--config", "puma.rb", "--bind", "tcp://127.0.0.1:#{port}", "--workers", "0", rackup]
      else
        File.write("#{directory}/Itsi.rb", "preload true\nrackup_file #{rackup.dump}\n")
        [*program("itsi-server", "itsi"), "--bind", "http://127.0.0.1:#{port}", "--workers", "1", "--fiber_scheduler", "EngineScheduler"]
      end
    end

    def self.program(gem, name) = ["-e", "load Gem.activate_bin_path(#{gem.dump}, #{name.dump})", "--"]

    def self.ready?(port)
      Net::HTTP.start("127.0.0.1", port, nil) { |http| http.get(NOTE) }.code == "200"
    rescue SystemCallError, EOFError
      false
    end
  end
end
