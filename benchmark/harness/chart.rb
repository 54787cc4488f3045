# frozen_string_literal: true

# Draws each workload's two ratios as SVG bars on a logarithmic scale.
module Chart
  SERIES = { "against async" => "#2a6fb0", "against the best peer" => "#e08a1e" }.freeze
  ROW = 26

  def self.across(ratio) = (200 + (Math.log2(ratio) * 90)).round

  def self.draw(results)
    height = 50 + (results.size * ROW)
    grid = [1, 2, 4, 8, 16].map do |ratio|
      %(<path d="M#{across(ratio.to_f)} 40V#{height}" stroke="#ccc"/><text x="#{across(ratio.to_f) - 6}" y="36">#{ratio}x</text>)
    end
    legend = SERIES.each_with_index.map { |(name, colour), index| %(<text x="#{200 + (index * 150)}" y="16" fill="#{colour}">■ #{name}</text>) }
    bars = results.each_with_index.map { |(name, ratios), index| bar(name, ratios, 48 + (index * ROW)) }
    <<~SVG
      <svg xmlns="http://www.w3.org/2000/svg" width="680" height="#{height}" font-family="sans-serif" font-size="12">
      <rect width="680" height="#{height}" fill="#fff"/>
      #{(grid + legend + bars).join("\n")}
      </svg>
    SVG
  end

  def self.bar(name, ratios, top)
    lines = ratios.zip(SERIES.values).each_with_index.map do |(ratio, colour), index|
      %(<path d="M200 #{top + (index * 10)}H#{across(ratio)}" stroke="#{colour}" stroke-width="9"/>) +
        %(<text x="#{across([ratio, 1.0].max || ratio) + 4}" y="#{top + (index * 10) + 3}" font-size="9">#{ratio.round(1)}</text>)
    end
    %(<text x="8" y="#{top + 9}">#{name}</text>#{lines.join})
  end
end
