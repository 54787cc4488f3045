# frozen_string_literal: true

module Bench
  # What can be measured, and how a process of each is started.
  module Engines
    ROOT = File.expand_path("../..", __dir__ || ".")
    BUILD = "#{ROOT}/build".freeze
    # Each engine's Ruby and gems, under build/. The patched Ruby also sees the gems of the stock one.
    PATCHED = %w[ruby patched stock].freeze
    STOCK = %w[stock stock].freeze
    ALL = {
      "builtin" => PATCHED, "builtin_sliced" => PATCHED, "builtin_offload" => PATCHED, "async_patched" => PATCHED, "light_threads" => PATCHED,
      "async_epoll" => STOCK, "async_uring" => STOCK, "carbon_fiber" => STOCK, "libev_scheduler" => STOCK,
      "uringmachine" => %w[conda/ruby4 ruby4], "threads" => STOCK, "mn_threads" => STOCK, "falcon" => STOCK
    }.freeze
    # Those of the tables of rates.
    GENERAL = %w[builtin async_epoll async_uring async_patched carbon_fiber libev_scheduler uringmachine threads mn_threads].freeze
    CHOSEN = ENV.fetch("ENGINES", "").split.freeze

    def self.chosen(engines) = CHOSEN.empty? ? engines : engines & CHOSEN
    def self.peer?(engine) = ALL.fetch(engine) != PATCHED

    # Yields the output and the ID of a Ruby process, and kills it afterwards or after `limit` seconds.
    def self.launch(engine, arguments, limit, environment = {}, directory = "#{ROOT}/benchmark")
      ruby = "#{BUILD}/#{ALL.fetch(engine).first}/bin/ruby"
      gems = ALL.fetch(engine).drop(1).map { |name| "#{BUILD}/gems/#{name}" }
      # The empty last entry of GEM_PATH stands for that Ruby's own gems.
      settings = { "ENGINE" => engine, "GEM_HOME" => gems.fetch(0), "GEM_PATH" => "#{gems.join(":")}:",
                   "RUBY_MN_THREADS" => engine == "mn_threads" ? "1" : "0" }
      output = IO.popen(settings.merge(environment), [ruby, "--yjit", *arguments], chdir: directory, err: ["#{BUILD}/log/bench-#{engine}.log", "a"])
      pid = output.pid or raise IOError, "no process"
      watchdog = Thread.new { sleep(limit) && kill(pid) }
      begin
        yield output, pid
      ensure
        watchdog.kill
        watchdog.join
        kill(pid)
        output.close
      end
    rescue SystemCallError, IOError
      nil
    end

    # The numbers on the first line that a script prints.
    def self.figures(engine, arguments, limit, environment = {})
      launch(engine, arguments, limit, environment) { |output, _| output.gets&.split&.map(&:to_f) }
    end

    # A process and its descendants.
    def self.family(pid)
      [pid, *Dir["/proc/#{pid}/task/*/children"].flat_map { |file| File.read(file).split }.flat_map { |child| family(child.to_i) }]
    rescue Errno::ENOENT, Errno::ESRCH
      [pid] # one of its threads has just ended
    end

    def self.kill(pid)
      family(pid).each do |member|
        Process.kill(:KILL, member)
      rescue Errno::ESRCH
        next
      end
    end
  end
end
