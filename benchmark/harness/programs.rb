# frozen_string_literal: true

require_relative "database"
require_relative "section"

module Bench
  # The clients of programs.rb. Each talks to another process, which is the same for every engine.
  class Programs < Section
    def rows = %w[net_http net_http_tls net_http_connect pg_query]

    def run(names)
      engines = Engines.chosen(Engines::GENERAL)
      heading("Requests or queries per second, from 20 clients:", ["program", *engines, "vs async", "vs best peer"])
      names.each do |program|
        samples = with_server(program) { |address| interleave(engines) { |engine| Engines.figures(engine, ["programs.rb", program, address, "0.5"], 4) } }
        row([program, *samples.values.map { |list| rate(list) }, *leads(samples).map { |lead| ratio(lead) }])
      end
    end

    private

    def with_server(program)
      return yield Database.url if program == "pg_query"

      result = Engines.launch("builtin", program.end_with?("tls") ? %w[http.rb tls] : %w[http.rb], 60 * ROUNDS) { |output, _| yield output.readline.chomp }
      result || abort("The server for #{program} did not start")
    end
  end
end
