# frozen_string_literal: true

# Usage: ruby run.rb [NAME...]     (through `make bench BENCH="NAME..."`)
# Measures every engine, a round at a time, and prints Markdown tables. A name is
# a workload, or "http", "scale" or "overhead". docs/performance.md has the method.
require "etc"
require "open3"
require "socket"
require "tempfile"
require_relative "chart"

class Bench
  ROUNDS = Integer(ENV.fetch("ROUNDS", 3))
  SECONDS = "0.5"
  BUILD = File.expand_path("../build", __dir__ || ".")
  # Each engine's Ruby and gems, under build/.
  ENGINES = {
    "builtin" => %w[ruby patched], "async_epoll" => %w[stock stock], "async_uring" => %w[stock stock], "async_patched" => %w[ruby patched],
    "carbon_fiber" => %w[stock stock], "libev_scheduler" => %w[stock stock], "uringmachine" => %w[conda/ruby4 ruby4], "threads" => %w[stock stock]
  }.freeze
  WORKLOADS = %w[sleep_zero queue mutex spawn timers timeout echo_unix echo_tcp echo_select other_thread allocate allocate_alone allocate_busy resolve
                 file_read bulk_tcp copy_stream process echo_read echo_gets echo_nonblock echo_recv echo_buffer echo_tls echo_straight accept].freeze
  # Idle connections, busy ones, and whether each request has its own.
  LOADS = [[0, 10], [990, 10], [0, 1000], [9990, 10], [0, 10_000]].then { |loads| loads.map { |load| [*load, 0] } + loads.map { |load| [*load, 1] } }.freeze

  def run(names)
    names = [*WORKLOADS, "http", "scale", "overhead"] if names.empty?
    unknown = names - WORKLOADS - %w[http scale overhead]
    abort "No such benchmark: #{unknown.join(" ")}. There are: #{WORKLOADS.join(" ")} http scale overhead" if unknown.any?

    Process.setrlimit(:NOFILE, Process.getrlimit(:NOFILE).last)
    workloads(names & WORKLOADS) if names.intersect?(WORKLOADS)
    http if names.include?("http")
    scale if names.include?("scale")
    overhead if names.include?("overhead")
  end

  private

  # Yields the output and the process ID of `script`, and kills it afterwards or after `limit` seconds.
  def launch(engine, script, arguments, limit)
    ruby, gems = ENGINES.fetch(engine)
    command = ["#{BUILD}/#{ruby}/bin/ruby", "--yjit", "#{__dir__}/#{script}", *arguments]
    output = IO.popen({ "ENGINE" => engine, "GEM_HOME" => "#{BUILD}/gems/#{gems}" }, command, err: ["#{BUILD}/log/bench-#{engine}.log", "a"])
    watchdog = Thread.new { sleep(limit) && Process.kill(:KILL, output.pid) }
    begin
      yield output, output.pid
    ensure
      watchdog.kill
      watchdog.join
      Process.kill(:KILL, output.pid)
      output.close
    end
  rescue SystemCallError, IOError
    nil
  end

  def figures(engine, script, arguments, limit = 5)
    launch(engine, script, arguments, limit) { |output, _| output.gets&.split&.map(&:to_f) }
  end

  # Each engine's samples. One that fails, by a crash, a hang or a wrong result, has none.
  def interleave(engines)
    samples = engines.to_h { |engine| [engine, Array.new(0) { [0.0] }] }
    ROUNDS.times do |round|
      samples.each do |engine, list|
        next if list.size < round

        sample = yield engine
        sample ? list << sample : list.clear
      end
    end
    samples
  end

  def median(samples, index = 0) = samples.map { |sample| sample.fetch(index) }.sort.fetch(samples.size / 2, 0.0)
  def short(rate) = rate >= 1e6 ? format("%.2fM", rate / 1e6) : format("%.3gk", [rate / 1e3, 999].min)
  def ratio(ours, theirs) = theirs.zero? ? "" : format("%.2fx", ours / theirs)
  def row(cells) = puts("| #{cells.join(" | ")} |")
  def heading(cells) = [cells, ["---"] * cells.size].each { |line| row(line) }

  def rate(samples)
    return "fails" if samples.empty?

    rates = samples.map { |sample| sample.fetch(0) }.sort
    "#{short(median(samples))} ±#{((rates.fetch(-1) - rates.fetch(0)) * 50 / median(samples)).round}%"
  end

  def best(medians, engines) = medians.slice(*engines).values.max || 0.0
  def best_async(medians) = best(medians, %w[async_epoll async_uring])
  def best_gem(medians) = best(medians, ENGINES.keys - %w[builtin threads async_patched])

  def workloads(names)
    puts "", "Operations per second:", ""
    heading(["workload", *ENGINES.keys, "vs async", "vs best gem", "C loop"])
    results = names.to_h do |name|
      samples = interleave(ENGINES.keys + (%w[echo_unix echo_tcp].include?(name) ? ["C"] : [])) do |engine|
        engine == "C" ? [Open3.capture2("#{BUILD}/echo", name, SECONDS).first.to_f] : figures(engine, "workloads.rb", [name, SECONDS])
      end
      medians = samples.transform_values { |list| median(list) }
      ours = medians.fetch("builtin")
      limit = samples.key?("C") ? "#{rate(samples.fetch("C"))} (we reach #{(ours * 100 / medians.fetch("C")).round}%)" : ""
      row([name, *ENGINES.keys.map { |engine| rate(samples.fetch(engine)) }, ratio(ours, best_async(medians)), ratio(ours, best_gem(medians)), limit])
      [name, [ours / best_async(medians), ours / best_gem(medians)]]
    end
    File.write("#{BUILD}/performance.svg", Chart.draw(results.select { |_, ratios| ratios.all?(&:finite?) }))
  end

  def cpu_seconds(pid) = File.read("/proc/#{pid}/stat").rpartition(")").last.split.values_at(11, 12).sum(&:to_i).fdiv(Etc.sysconf(Etc::SC_CLK_TCK) || 100)

  # Requests per second, the 99th percentile in ms, and the server's CPU per request in µs.
  def wrk(port, pid, busy, closing)
    before = cpu_seconds(pid)
    headers = closing == 1 ? ["-H", "Connection: close"] : Array.new(0, "")
    report = Open3.capture2("wrk", "-t1", "-c#{busy}", "-d#{busy > 1000 ? 2 : 1}s", "--timeout", "5s", "--latency", *headers, "http://127.0.0.1:#{port}/").first
    requests = report[/(\d+) requests in/, 1].to_i
    return if requests.zero? || report.include?("Non-2xx")

    latency = report[/99%\s+([\d.]+)/, 1].to_f * { "us" => 0.001, "ms" => 1.0 }.fetch(report[/99%\s+[\d.]+(\w+)/, 1].to_s, 1000.0)
    [report[%r{Requests/sec:\s+([\d.]+)}, 1].to_f, latency, (cpu_seconds(pid) - before) * 1e6 / requests]
  end

  def http_sample(engine, idle, busy, closing)
    sockets = [] #: Array[TCPSocket]
    launch(engine, "http.rb", [], 15) do |output, pid|
      port = output.gets.to_i
      # Each makes one request, so that the server is known to hold it.
      (idle + 1).times.each_slice(500) do |slice|
        fresh = slice.map { TCPSocket.new("127.0.0.1", port).tap { |socket| (sockets << socket) && socket.write("GET / HTTP/1.1\r\n\r\n") } }
        fresh.each { |socket| socket.readpartial(100).end_with?("hello") or raise IOError }
      end
      wrk(port, pid, busy, closing)
    end.tap { sockets.each(&:close) }
  end

  def http
    puts "", "HTTP requests per second; 99th percentile; server CPU per request:", ""
    heading(["connections", *ENGINES.keys, "vs async", "vs best gem"])
    LOADS.each do |load|
      idle, busy, closing = load.fetch(0), load.fetch(1), load.fetch(2) # rubocop:disable Style/ParallelAssignment
      samples = interleave(ENGINES.keys) { |engine| http_sample(engine, idle, busy, closing) }
      medians = samples.transform_values { |list| median(list) }
      cells = samples.values.map { |list| list.empty? ? "fails" : "#{rate(list)}; #{median(list, 1).round(1)} ms; #{median(list, 2).round(1)} µs" }
      ours = medians.fetch("builtin")
      title = "#{busy} busy, #{idle} idle, #{closing == 1 ? "one request each" : "keep-alive"}"
      row([title, *cells, ratio(ours, best_async(medians)), ratio(ours, best_gem(medians))])
    end
  end

  def scale
    puts "", "Asked for 250,000 parked fibers:", ""
    heading(["engine", "parked", "KiB each", "still resident afterwards"])
    %w[builtin async_epoll].each do |engine|
      sample = figures(engine, "scale.rb", ["250000"], 120)
      row([engine, *(sample ? [sample.fetch(0).to_i, sample.fetch(1).round(1), "#{sample.fetch(2).round}%"] : ["fails"])])
    end
    puts "", "Nanoseconds per operation on builtin, by number of fibers:", ""
    counts = %w[100 1000 10000 100000]
    heading(["workload", *counts])
    %w[sleep_zero expiring beside].each do |name|
      row([name, *counts.map { |count| figures("builtin", "workloads.rb", ["#{name}:#{count}", "1"], 120)&.then { |rates| (1e9 / rates.fetch(0)).round } }])
    end
  end

  def instructions(ruby, name, count)
    command = ["valgrind", "--tool=callgrind", "--callgrind-out-file=#{File::NULL}", "#{BUILD}/#{ruby}/bin/ruby", "--disable-gems"]
    Open3.capture2e(*command, "#{__dir__}/overhead.rb", name, count.to_s).first[/Collected : (\d+)/, 1].to_i
  end

  def overhead
    puts "", "Instructions per operation with no scheduler:", ""
    heading(%w[workload stock patched change])
    %w[io buffered_io queue mutex fiber_switch fiber_start].each do |name|
      costs = %w[stock ruby].map { |ruby| (instructions(ruby, name, 110_000) - instructions(ruby, name, 10_000)) / 100_000.0 }
      row([name, *costs.map(&:round), format("%+.1f%%", ((costs.fetch(1) / costs.fetch(0)) - 1) * 100)])
    end
  end
end

$stdout.sync = true
Bench.new.run(ARGV)
