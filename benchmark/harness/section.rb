# frozen_string_literal: true

require_relative "engines"

module Bench
  # A part of the benchmark: takes samples, and prints them as a table. A sample's first figure is a rate.
  class Section
    ROUNDS = Integer(ENV.fetch("ROUNDS", 3))

    def name = self.class.name.to_s.delete_prefix("Bench::").downcase

    # Those that can be asked for by name.
    def rows = []

    private

    # Each engine's samples. One that fails, by a crash, a hang or a wrong result, has none.
    def interleave(engines)
      samples = engines.to_h { |engine| [engine, Array.new(0) { [0.0] }] }
      ROUNDS.times do |round|
        (round.zero? ? engines : contenders(samples)).each do |engine|
          sample = yield engine
          sample ? samples.fetch(engine) << sample : samples.fetch(engine).clear
        end
      end
      samples
    end

    # Only the engines that decide a ratio are worth more rounds: ours, async's best, and the two best peers.
    def contenders(samples)
      working = samples.keys.reject { |engine| samples.fetch(engine).empty? }.sort_by { |engine| -median(samples.fetch(engine)) }
      peers = working.select { |engine| Engines::ALL.key?(engine) && Engines.peer?(engine) }
      (working - peers - ["async_patched"]) | peers.first(2) | peers.grep(/\Aasync/).first(1)
    end

    def median(samples, index = 0) = samples.map { |sample| sample.fetch(index) }.sort.fetch(samples.size / 2, 0.0)

    def short(rate)
      return format("%.3g", rate) if rate < 999

      rate >= 1e6 ? format("%.2fM", rate / 1e6) : format("%.3gk", [rate / 1e3, 999].min)
    end

    def ratio(value) = value.finite? && value.positive? ? format("%.2fx", value) : ""
    def row(cells) = puts("| #{cells.join(" | ")} |")

    def heading(title, cells)
      puts "", title, ""
      [cells, ["---"] * cells.size].each { |line| row(line) }
    end

    def rate(samples)
      return "fails" if samples.empty?
      return short(median(samples)) if samples.one?

      rates = samples.map { |sample| sample.fetch(0) }.sort
      "#{short(median(samples))} ±#{((rates.fetch(-1) - rates.fetch(0)) * 50 / median(samples)).round}%"
    end

    # Our rate over async's best, and over the best peer's.
    def leads(samples)
      medians = samples.slice(*Engines::ALL.keys).transform_values { |list| median(list) }
      peers = medians.keys.select { |engine| Engines.peer?(engine) }
      [peers.grep(/\Aasync/), peers].map { |engines| medians.fetch("builtin", 0.0) / (medians.slice(*engines).values.max || 0.0) }
    end
  end
end
