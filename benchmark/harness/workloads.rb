# frozen_string_literal: true

require "open3"
require_relative "chart"
require_relative "section"

module Bench
  # The microbenchmarks of workloads.rb.
  class Workloads < Section
    SECONDS = "0.3"
    IN_C = %w[echo_unix echo_tcp].freeze
    # These switch by `sleep 0`, from which an M:N thread returns without letting another run.
    NO_MN_SWITCH = %w[sleep_zero mutex spawn timeout allocate allocate_alone allocate_busy].freeze

    def rows
      %w[sleep_zero queue mutex spawn timers timeout echo_unix echo_tcp echo_select other_thread other_thread_16 allocate allocate_alone allocate_busy
         resolve resolve_16 file_read file_read_large open_append_close bulk_tcp copy_stream process echo_read echo_gets echo_nonblock echo_recv
         echo_buffer echo_tls echo_straight accept]
    end

    def run(names)
      engines = Engines.chosen(Engines::GENERAL)
      heading("Operations per second:", ["workload", *engines, "vs async", "vs best peer", "C loop"])
      results = names.to_h do |workload|
        samples = measure(workload, engines)
        cells = engines.map { |engine| samples.key?(engine) ? rate(samples.fetch(engine)) : "no switch" }
        row([workload, *cells, *leads(samples).map { |lead| ratio(lead) }, limit(samples)])
        [workload, leads(samples)]
      end
      File.write("#{Engines::BUILD}/performance.svg", Chart.draw(results.select { |_, ratios| ratios.all? { |lead| lead.finite? && lead.positive? } }))
    end

    private

    def measure(workload, engines)
      engines -= ["mn_threads"] if NO_MN_SWITCH.include?(workload)
      engines += ["C"] if IN_C.include?(workload)
      interleave(engines) do |engine|
        next [Open3.capture2("#{Engines::BUILD}/echo", workload, SECONDS).first.to_f] if engine == "C"

        Engines.figures(engine, ["workloads.rb", workload, SECONDS], 6)
      end
    end

    def limit(samples)
      return "" unless samples.key?("C") && samples.key?("builtin")

      "#{rate(samples.fetch("C"))} (we reach #{(median(samples.fetch("builtin")) * 100 / median(samples.fetch("C"))).round}%)"
    end
  end
end
